// What the Hopper kernel's main loops work on: a tile's totals, and a stage of the ring.
#pragma once

#include "gemm/sm90/mixed_input/cta.cuh"

namespace paddle_tune::fp8int4 {

template <class S>
using Totals = float[S::kBlocks][S::kSums];

template <class S>
__device__ __forceinline__ void clear(Totals<S>& totals) {
#pragma unroll
  for (auto& block : totals) {
#pragma unroll
    for (float& total : block) total = 0;
  }
}

// One stage as a consumer warp reads it.
template <class S>
struct StageView {
  uint32_t base, lane_weights;
  uint64_t x;

  __device__ StageView(const Block& block, const Consumer<S>& me, int stage)
      : base(block.stage(stage)),
        lane_weights(base + S::kXBytes + me.weights_offset),
        x(cuda::describe_tile(base)) {}

  __device__ uint64_t x_at(int k) const {
    const int within = k % cuda::kSwizzleBytes;
    return cuda::advance_tile(x, (k - within) * S::kTokens + within);
  }
  __device__ uint32_t scales() const { return base + S::kXBytes + S::kWeightBytes; }
};

}  // namespace paddle_tune::fp8int4
