// The compiled instances of the portable kernel, and its one parameter.
#pragma once

#include <iterator>

#include "gemm/mixed_input.h"
#include "gemm/scheduler/work.h"

namespace paddle_tune::gemm::mixed_input {

constexpr int kMmaStages = 3;
constexpr int kMmaSpan = 128;         // The K that a warp takes of each stage.
constexpr int kMmaWarpChannels = 32;  // Two strips.

struct MmaTile {
  int warps_n, warps_m, warps_k;
  int warp_tokens;

  constexpr int channels() const { return warps_n * kMmaWarpChannels; }
  constexpr int tokens() const { return warps_m * warp_tokens; }
  constexpr int stage_k() const { return warps_k * kMmaSpan; }
  constexpr int threads() const { return warps_n * warps_m * warps_k * 32; }
  constexpr int x_bytes() const { return tokens() * stage_k(); }
  constexpr int weight_bytes() const { return channels() * stage_k() / 2; }

  // With room for float32, so that a config suits every dtype.
  constexpr int scale_bytes(int groupsize) const {
    return groupsize ? stage_k() / groupsize * channels() * 4 : 0;
  }
  constexpr int stage_bytes(int groupsize, bool zero_points) const {
    return x_bytes() + weight_bytes() + (zero_points ? 2 : 1) * scale_bytes(groupsize);
  }
};

// warps_n, warps_m, warps_k, warp_tokens
inline constexpr MmaTile kMmaTiles[] = {{1, 1, 4, 8},  {1, 1, 4, 16}, {2, 1, 2, 16}, {2, 1, 2, 32},
                                        {2, 2, 2, 32}, {4, 2, 1, 32}, {4, 1, 1, 32}};
inline constexpr int kMmaTileCount = std::size(kMmaTiles);

struct MmaParams : TileSpace {
  Output output;
  const char *x, *weight, *group_scales, *zero_points;  // The last two may be null.
  int k, scale_groups;
  int stage_bytes;
};

const void* mma_kernel_for(int tile, int groupsize);

}  // namespace paddle_tune::gemm::mixed_input
