// The gated store. A tile's first half of channels are gates, and its second half their ups. They
// are in different warps, so the usual stores put them in shared memory as bfloat16, and then all
// threads activate them. That is one short loop, where registers would need it for every sum.
#pragma once

#include "cuda/convert.cuh"
#include "cuda/wgmma.cuh"
#include "gemm/epilogue/activation.h"
#include "gemm/epilogue/output.h"

namespace paddle_tune::gemm {

// A tile in shared memory.
struct StagedTile {
  uint32_t base;
  int row_bytes, box_bytes;  // A box has 64 channels.
  int swizzle;

  __device__ static StagedTile in_rows(uint32_t base, int channels) {
    return {base, 2 * channels, cuda::kSwizzleBytes, 0};
  }
  __device__ static StagedTile in_boxes(uint32_t base, int tokens) {
    return {base, cuda::kSwizzleBytes, tokens * cuda::kSwizzleBytes, 0x70};
  }

  __device__ uint32_t at(unsigned row, unsigned channel) const {
    return base + channel / 64 * box_bytes + row * row_bytes +
           (channel % 64 * 2 ^ (row * 16 & swizzle));
  }
};

template <int kChannels, int kThreads, int kValues>
__device__ __forceinline__ void activate_pieces(const StagedTile& tile, int rows, const Output& out,
                                                const Activation& activation, int64_t out_row,
                                                int out_channel) {
  using Piece = std::conditional_t<kValues == 8, float4, uint32_t>;
  constexpr unsigned kHalf = kChannels / 2, kPieces = kHalf / kValues;
  static_assert(kThreads % kPieces == 0);
  const auto load = [](uint32_t address) {
    if constexpr (kValues == 8) {
      return cuda::load_shared_float4(address);
    } else {
      return cuda::load_shared(address);
    }
  };
  const unsigned thread = cuda::thread_index(), channel = thread % kPieces * kValues;
  const unsigned width = out.n / 2u;
  if (out_channel + channel >= width) rows = 0;
  auto* const column = static_cast<uint16_t*>(out.data) + out_row * width + out_channel + channel;
#pragma unroll 1
  for (int row = thread / kPieces; row < rows; row += kThreads / kPieces) {
    const Piece gates = load(tile.at(row, channel)), ups = load(tile.at(row, kHalf + channel));
    Piece values;
#pragma unroll
    for (int i = 0; i < kValues / 2; ++i) {
      const auto pair = [&](const Piece& piece) {
        return cuda::unpack_pair(reinterpret_cast<const uint32_t*>(&piece)[i], DType::kBFloat16);
      };
      const float2 gate = pair(gates), up = pair(ups);
      reinterpret_cast<uint32_t*>(&values)[i] =
          cuda::pack_pair(activation(gate.x, up.x), activation(gate.y, up.y), DType::kBFloat16);
    }
    *reinterpret_cast<Piece*>(column + uint64_t{static_cast<unsigned>(row)} * width) = values;
  }
  __syncwarp();
}

// By the CTA's first kThreads, after a barrier. Few rows are a matter of latency, so a thread takes
// two values at a time; with many, SwiGLU takes eight.
template <int kChannels, int kThreads, bool kHasManyRows>
__device__ __forceinline__ void activate(const StagedTile& tile, int rows, const Output& out,
                                         const Activation& activation, int64_t out_row,
                                         int out_channel) {
  if (kHasManyRows && activation.gate == Gate::kSilu) {
    Activation silu = activation;
    silu.gate = Gate::kSilu;
    return activate_pieces<kChannels, kThreads, 8>(tile, rows, out, silu, out_row, out_channel);
  }
  activate_pieces<kChannels, kThreads, 2>(tile, rows, out, activation, out_row, out_channel);
}

}  // namespace paddle_tune::gemm
