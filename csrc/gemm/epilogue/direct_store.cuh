// Writes a swapped tile's results straight from registers, in whole 32-byte sectors.
//
// There are two ways in which a lane's two channels lie in their strip, and each is a struct:
//   store_chunk   takes the sums of one chunk, as the tensor cores leave them;
//   store_tokens  takes those of two tokens, as a split-K reduction leaves them: lane % 8 is g.
#pragma once

#include "gemm/fragment.cuh"

namespace paddle_tune::gemm {

class OutputTile {
 public:
  // `row` is the tile's first in the output, and `real_tokens` how many from there are written.
  __device__ OutputTile(void* out, int n, DType out_dtype, unsigned row, int real_tokens,
                        int channel)
      : dtype(out_dtype),
        tokens(real_tokens),
        channels_(n - channel),
        row_bytes_(2u * n),
        out_(static_cast<char*>(out)),
        corner_(static_cast<char*>(out) + uint64_t{row} * row_bytes_ + 2u * channel) {}

  __device__ char* at(unsigned token, unsigned channel) const {
    return corner_ + uint64_t{token} * row_bytes_ + 2 * channel;
  }
  __device__ bool has(int token, int channel) const {
    return channel < channels_ && token < tokens;
  }

  // Two channels of each.
  __device__ void store_two_tokens(int token, int channel, uint32_t first, uint32_t second) const {
    char* const to = at(token, channel);
    cuda::store_if(has(token, channel), to, first);
    cuda::store_if(has(token + 1, channel), to + row_bytes_, second);
  }

  // Likewise, where the output is float32, and so has everything twice as far from its start.
  __device__ void store_floats(int token, int channel, float4 values) const {
    char* const to = at(token, channel) + (at(token, channel) - out_);
    if (has(token, channel)) *reinterpret_cast<float2*>(to) = {values.x, values.z};
    if (has(token + 1, channel))
      *reinterpret_cast<float2*>(to + 2ull * row_bytes_) = {values.y, values.w};
  }

  const DType dtype;
  const int tokens;

 private:
  int channels_;
  unsigned row_bytes_;
  char *out_, *corner_;
};

// Channels 2g and 2g + 1: weights that were decoded in registers.
template <bool kTakesFloat32>
struct Adjacent {
  __device__ static void store_chunk(const OutputTile& tile, int strip, int chunk, float4 values) {
    store(tile, chunk * kChunkTokens + lane_token(), strip * kStripChannels + lane_channel(),
          values);
  }

  __device__ static int reduced_channel(int strip) {
    return strip * kStripChannels + cuda::lane_index() % 8 * 2;
  }

  __device__ static void store_tokens(const OutputTile& tile, int strip, int token, float4 values) {
    store(tile, token, reduced_channel(strip), values);
  }

 private:
  __device__ static void store(const OutputTile& tile, int token, int channel, float4 values) {
    if (kTakesFloat32 && tile.dtype == DType::kFloat32)
      return tile.store_floats(token, channel, values);
    tile.store_two_tokens(token, channel, cuda::pack_pair(values.x, values.z, tile.dtype),
                          cuda::pack_pair(values.y, values.w, tile.dtype));
  }
};

using AdjacentChannels = Adjacent<false>;

// Channels g and g + 8: weights that wgmma read from shared memory. Neighbouring lanes trade one
// channel each, to hold adjacent ones.
struct DistantChannels {
  __device__ static void store_chunk(const OutputTile& tile, int strip, int chunk, float4 values) {
    const int lane = cuda::lane_index();
    const uint2 four =
        trade(cuda::transpose_matrix(cuda::pack_pair(values.x, values.y, tile.dtype)),
              cuda::transpose_matrix(cuda::pack_pair(values.z, values.w, tile.dtype)));
    const int token = chunk * kChunkTokens + lane / 4;
    const int channel = strip * kStripChannels + lane % 2 * 8 + lane % 4 / 2 * 4;
    if (tile.has(token, channel)) *reinterpret_cast<uint2*>(tile.at(token, channel)) = four;
  }

  __device__ static void store_tokens(const OutputTile& tile, int strip, int token, float4 values) {
    const int lane = cuda::lane_index();
    const auto [first, second] = trade(cuda::pack_pair(values.x, values.y, tile.dtype),
                                       cuda::pack_pair(values.z, values.w, tile.dtype));
    tile.store_two_tokens(token, strip * kStripChannels + lane % 2 * 8 + lane % 8 / 2 * 2,
                          __byte_perm(first, second, 0x5410), __byte_perm(first, second, 0x7632));
  }

 private:
  __device__ static uint2 trade(uint32_t low, uint32_t high) {
    const bool odd = cuda::lane_index() % 2;
    const uint32_t other = __shfl_xor_sync(cuda::kAllLanes, odd ? low : high, 1);
    return odd ? uint2{other, high} : uint2{low, other};
  }
};

// transform(token, sums) takes the lane's two tokens of a chunk.
template <class Channels, int kSums, class Transform>
__device__ __forceinline__ void store_directly(const OutputTile& tile, int strip,
                                               const float (&totals)[kSums], Transform transform) {
#pragma unroll
  for (int chunk = 0; chunk < kSums / 4; ++chunk) {
    if (chunk > 0 && chunk * kChunkTokens >= tile.tokens) break;
    Channels::store_chunk(
        tile, strip, chunk,
        transform(chunk * kChunkTokens + lane_token(), cuda::chunk_of(totals, chunk)));
  }
}

}  // namespace paddle_tune::gemm
