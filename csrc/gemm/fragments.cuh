// A lane's view of a tile, for both kernel families. Weights are the tensor cores' A operand and
// tokens their columns, so lane 4*g + t has channels 2g and 2g + 1 of its warp's strip of 16, and
// tokens 2t and 2t + 1 of each chunk of 8. Its four sums in a chunk are ordered: even channel at
// both tokens, odd channel at both tokens.
#pragma once

#include "cuda/convert.cuh"
#include "gemm/output.h"

namespace paddle_tune::fp8int4 {

constexpr int kChunkTokens = 8;
constexpr int kUnitDepth = 4 * kAtomSize;  // The K that one ldmatrix brings: two tensor-core steps.
constexpr int kUnitBytes = 4 * kAtomBytes;
constexpr uint32_t kFourOnes = 0x38383838;  // In e4m3.

__device__ __forceinline__ int lane_channel() { return cuda::lane_index() / 4 * 2; }
__device__ __forceinline__ int lane_token() { return cuda::lane_index() % 4 * 2; }

// Two atoms' words to the A fragment of one step of 32.
__device__ __forceinline__ void decode_step(uint32_t first, uint32_t second, uint32_t (&a)[4]) {
  decode_word(first, a[0], a[1]);
  decode_word(second, a[2], a[3]);
}

// totals += sums * the factor of each sum's channel.
template <int kCount>
__device__ __forceinline__ void add_scaled(float (&totals)[kCount], const float (&sums)[kCount],
                                           float2 factors) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) totals[i] += sums[i] * (i % 4 < 2 ? factors.x : factors.y);
}

// Zero points meet sums of plain x, while scales meet sums of q / kDecodedScale.
__device__ __forceinline__ float2 in_decoded_units(float2 zero_points) {
  return {zero_points.x / kDecodedScale, zero_points.y / kDecodedScale};
}

struct ChannelTerms {
  float2 scale, bias;

  // Both channels of the chunk's first or second token, in the output's dtype.
  __device__ uint32_t apply(float even, float odd, DType dtype) const {
    return cuda::pack_pair(fmaf(even, scale.x, bias.x), fmaf(odd, scale.y, bias.y), dtype);
  }
};

__device__ __forceinline__ float4 scale_tokens(float4 sums, float2 x_scale) {
  return {sums.x * x_scale.x, sums.y * x_scale.y, sums.z * x_scale.x, sums.w * x_scale.y};
}

// Writes a lane's four results straight from registers; eight lanes fill a 32-byte sector.
__device__ __forceinline__ void store_chunk(const Output& out, int token, int channel, float4 sums,
                                            const ChannelTerms& terms) {
  if (channel >= out.n || token >= out.m) return;
  uint32_t* pair = static_cast<uint32_t*>(out.data) + (int64_t{token} * out.n + channel) / 2;
  pair[0] = terms.apply(sums.x, sums.z, out.dtype);
  if (token + 1 < out.m) pair[out.n / 2] = terms.apply(sums.y, sums.w, out.dtype);
}

}  // namespace paddle_tune::fp8int4
