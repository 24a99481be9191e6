// What happens to a lane's four sums in a chunk, between the main loop and a store.
#pragma once

#include "gemm/epilogue/output.h"
#include "gemm/fragment.cuh"

namespace paddle_tune::gemm {

struct Unchanged {
  __device__ float4 operator()(int /*token*/, float4 sums) const { return sums; }
};

// The transform of a lane's two channels.
struct LaneTransform {
  ChannelTerms even, odd;

  __device__ float4 operator()(const Output& out, float4 sums, float2 x_scale = {1, 1}) const {
    return {transformed(out, sums.x, even, x_scale.x), transformed(out, sums.y, even, x_scale.y),
            transformed(out, sums.z, odd, x_scale.x), transformed(out, sums.w, odd, x_scale.y)};
  }
};

// A tile's part of the Output's vectors, in shared memory. Copying them there during the main loop
// hides their latency at no cost in registers.
template <int kChannels, bool kHasChannelScale, bool kMayBeGated>
struct StagedVectors {
  const Output& out;
  uint32_t channels;  // Each term in turn, with room for float32.
  uint32_t x_scales;  // One a token.

  // Starts copying one 16-byte piece of each vector of channels, out of the tile's channels from
  // `first` up to `end`. `offset` is where the expert's vectors start.
  __device__ void fetch_channels(int piece, int first, int end, int tile_channel,
                                 int64_t offset = 0) const {
    const int gated = kMayBeGated && out.is_gated, to_ups = gated * (out.n - kChannels) >> 1;
#pragma unroll
    for (int term = kFirstTerm; term < kChannelTerms; ++term) {
      const ChannelVector& vector = out.vectors[term];
      if (!vector.data) continue;
      // In shifts, since with little K a tile waits for the warp that runs this.
      const int shift = vector.dtype == DType::kFloat32 ? 2 : 1;
      const int channel = first + (piece << (4 - shift));
      const int in_matrix =
          (tile_channel >> gated) + channel + (channel < kChannels / 2 ? 0 : to_ups);
      const int64_t index = offset + min(in_matrix, out.n - (16 >> shift));
      const char* const source = static_cast<const char*>(vector.data) + (index << shift);
      if (channel < end) cuda::copy_async<16>(staged(term) + (channel << shift), source);
    }
  }

  __device__ bool has_channel_terms() const {
    bool any = false;
#pragma unroll
    for (int term = kFirstTerm; term < kChannelTerms; ++term)
      any |= out.vectors[term].data != nullptr;
    return any;
  }

  __device__ void fetch_x_scale(int token, int row) const {
    cuda::copy_async<4>(x_scales + 4 * token, out.x_scale + row);
  }

  __device__ LaneTransform of_channels(int channel) const {
    LaneTransform lane;
#pragma unroll
    for (int term = kFirstTerm; term < kChannelTerms; ++term) {
      if (!out.vectors[term].data) continue;
      const float2 pair = cuda::load_shared_pair(staged(term), channel, out.vectors[term].dtype);
      lane.even.values[term] = pair.x, lane.odd.values[term] = pair.y;
    }
    return lane;
  }

  __device__ float2 of_tokens(int token) const {
    return cuda::load_shared_float2(x_scales + 4 * token);
  }

  // The whole transform of a lane's two channels, for a store that takes (token, sums).
  __device__ auto transform(int channel) const {
    return [this, lane = of_channels(channel)](int token, float4 sums) {
      return lane(out, sums, out.x_scale ? of_tokens(token) : float2{1, 1});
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
  static constexpr int kFirstTerm = kHasChannelScale ? kScale : kScale + 1;

  __device__ uint32_t staged(int term) const { return channels + term * 4 * kChannels; }
};

}  // namespace paddle_tune::gemm
