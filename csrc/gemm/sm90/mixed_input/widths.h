// The numbers of tokens for which an adaptive tile has a main loop. In a mask of them, bit i stands
// for 16 * i tokens, and bit 0 for 8.
#pragma once

#include <cstdint>

#include "core/integer.h"

namespace paddle_tune::gemm::mixed_input {

constexpr int kWidthStep = 16;
constexpr int kMostWidths = 13;

constexpr int width_of_bit(int bit) { return bit ? kWidthStep * bit : 8; }

// Rows are dealt out evenly, so only an expert with one tile has less than half a tile's worth.
// Every second width will do there.
constexpr uint32_t width_mask(int tile_tokens, bool is_narrow) {
  uint32_t mask = is_narrow ? 0b11 : 0b10;
  for (int bit = 2; bit <= tile_tokens / kWidthStep; ++bit) {
    if (bit % 2 == 0 || 2 * kWidthStep * bit > tile_tokens) mask |= 1 << bit;
  }
  return mask;
}

// 0 if there is none.
constexpr int narrower_width(uint32_t mask, int width) {
  for (int bit = width / kWidthStep - 1; bit >= 0; --bit) {
    if (mask >> bit & 1) return width_of_bit(bit);
  }
  return 0;
}

struct Width {
  int tokens, index;  // The index counts the mask's narrower widths.
};

PADDLE_TUNE_HOST_DEVICE inline Width covering_width(uint32_t mask, int tokens) {
  int bit = tokens <= 8 ? 0 : ceil_div(tokens, kWidthStep);
  bit += ~mask >> bit & 1;  // No two neighbouring widths are both missing.
#ifdef __CUDA_ARCH__
  return {width_of_bit(bit), __popc(mask & ((1 << bit) - 1))};
#else
  return {width_of_bit(bit), __builtin_popcount(mask & ((1 << bit) - 1))};
#endif
}

}  // namespace paddle_tune::gemm::mixed_input
