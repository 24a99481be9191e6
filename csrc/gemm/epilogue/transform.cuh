// What happens to a lane's four sums in a chunk, between the main loop and a store.
#pragma once

#include "gemm/epilogue/output.h"
#include "gemm/fragment.cuh"

namespace paddle_tune::gemm {

struct Unchanged {
  __device__ float4 operator()(int /*token*/, float4 sums) const { return sums; }
};

// Of the lane's two channels.
struct ScaleAndBias {
  float2 scale, bias;

  __device__ float4 operator()(float4 sums) const {
    return {fmaf(sums.x, scale.x, bias.x), fmaf(sums.y, scale.x, bias.x),
            fmaf(sums.z, scale.y, bias.y), fmaf(sums.w, scale.y, bias.y)};
  }
};

__device__ __forceinline__ float4 scale_tokens(float4 sums, float2 x_scale) {
  return {sums.x * x_scale.x, sums.y * x_scale.y, sums.z * x_scale.x, sums.w * x_scale.y};
}

// A tile's part of the Output's vectors, in shared memory. Copying them there during the main loop
// hides their latency at no cost in registers.
template <int kChannels, bool kHasChannelScale>
struct StagedVectors {
  const Output& out;
  uint32_t scales;    // Room for float32, and then as much for the bias.
  uint32_t x_scales;  // One a token.

  // Starts copying one 16-byte piece of each vector of channels, out of the tile's channels from
  // `first` up to `end`. `offset` is where the expert's vectors start.
  __device__ void fetch_channels(int piece, int first, int end, int tile_channel,
                                 int64_t offset = 0) const {
    const auto fetch = [&](uint32_t to, const void* from, DType dtype) {
      const int bytes = size_of(dtype);
      const int channel = first + piece * (dtype == DType::kFloat32 ? 4 : 8);
      if (channel >= end) return;
      const int64_t source = offset + min(tile_channel + channel, out.n - 16 / bytes);
      cuda::copy_async<16>(to + channel * bytes, static_cast<const char*>(from) + source * bytes);
    };
    if (kHasChannelScale && out.channel_scale) fetch(scales, out.channel_scale, out.scale_dtype);
    if (out.bias) fetch(biases(), out.bias, out.bias_dtype);
  }

  __device__ void fetch_x_scale(int token, int row) const {
    cuda::copy_async<4>(x_scales + 4 * token, out.x_scale + row);
  }

  __device__ ScaleAndBias of_channels(int channel) const {
    float2 scale = {1, 1}, bias = {0, 0};
    if (kHasChannelScale && out.channel_scale) {
      scale = cuda::load_shared_pair(scales, channel, out.scale_dtype);
    }
    if (out.bias) bias = cuda::load_shared_pair(biases(), channel, out.bias_dtype);
    return {{scale.x * out.factor, scale.y * out.factor}, bias};
  }

  __device__ float2 of_tokens(int token) const {
    return cuda::load_shared_float2(x_scales + 4 * token);
  }

  // The whole transform of a lane's two channels, for a store that takes (token, sums).
  __device__ auto transform(int channel) const {
    return [this, scale_and_bias = of_channels(channel)](int token, float4 sums) {
      return scale_and_bias(out.x_scale ? gemm::scale_tokens(sums, of_tokens(token)) : sums);
    };
  }

  template <int kMmaTiles, int kSums>
  __device__ void scale_tokens(float (&totals)[kMmaTiles][kSums]) const {
    if (!out.x_scale) return;
#pragma unroll
    for (int chunk = 0; chunk < kSums / 4; ++chunk) {
      const float2 factors = of_tokens(chunk * kChunkTokens + lane_token());
#pragma unroll
      for (auto& sums : totals) {
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[4 * chunk + i] *= i % 2 ? factors.y : factors.x;
      }
    }
  }

 private:
  __device__ uint32_t biases() const { return scales + 4 * kChannels; }
};

}  // namespace paddle_tune::gemm
