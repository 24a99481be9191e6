// The tiles of fp8 x int4's Hopper kernel that are also compiled for mixed_mm.
#pragma once

#include "core/dtype.h"
#include "gemm/sm90/mixed_input/tiles.h"

namespace paddle_tune::mixed_mm {

// Weights that lie as [K,N] come in boxes of this many channels, since DRAM wants long rows.
constexpr int kBoxChannels = 128;

constexpr float kBFloat16Divisor = 256;  // See Int8Weights::widen.

constexpr bool has_tile(const fp8int4::WgmmaTile& tile) {
  // Without promotion a wide tile has registers to spare, so the in-between widths gain little.
  const bool is_round = tile.tokens % 64 == 0 || tile.is_narrow();
  return tile.channels() % kBoxChannels == 0 && is_round && tile.groups_n == 2;
}

template <DType kDType>
const void* kernel_for(int tile, bool transposed);

}  // namespace paddle_tune::mixed_mm
