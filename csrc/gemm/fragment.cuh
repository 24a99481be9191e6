// A lane's share of a swapped tile, in which weights are the tensor cores' A operand and tokens
// their columns. A warp has a strip of 16 channels. In each chunk of 8 tokens, lane 4*g + t has
// four sums: its first channel at tokens 2t and 2t + 1, then its second channel at both.
#pragma once

#include "cuda/convert.cuh"

namespace paddle_tune::gemm {

constexpr int kStripChannels = 16;
constexpr int kChunkTokens = 8;

// Where weights are decoded in registers, the lane's channels are 2g and 2g + 1.
__device__ __forceinline__ int lane_channel() { return cuda::lane_index() / 4 * 2; }
__device__ __forceinline__ int lane_token() { return cuda::lane_index() % 4 * 2; }

// totals += sums * the factor of each sum's channel.
template <int kCount>
__device__ __forceinline__ void add_scaled(float (&totals)[kCount], const float (&sums)[kCount],
                                           float2 factors) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) totals[i] += sums[i] * (i % 4 < 2 ? factors.x : factors.y);
}

}  // namespace paddle_tune::gemm
