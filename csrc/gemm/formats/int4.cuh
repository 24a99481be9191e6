// The Hopper kernel's own weight format, packed int4. mixed_mm gives the kernel others like it.
#pragma once

#include "gemm/sm90/mixed_input/cta.cuh"

namespace paddle_tune::fp8int4 {

struct PackedInt4 {
  static constexpr bool kNeedsPromotion = true;

  // Calls move(offset in the stage's weights, coordinates) for this block's share of a stage.
  template <class S, class Move>
  __device__ static void for_each_box(const Block& block, int stage, int channel, Move move) {
    const int strip = block.slice_along_m(S::kChannels / kAtomSize);
    move(strip * S::kStripBytes, cuda::Coordinates{stage * S::kDepth, channel / kAtomSize + strip});
  }

  // What a lane reads for one unit: two wgmmas of one block of channels. `k` counts bytes of x.
  template <class S>
  struct Unit {
    uint32_t words[4];

    // Where the lane's reads start in a stage's weights.
    __device__ static int offset(int strip) {
      return strip * S::kStripBytes + cuda::lane_index() * 16;
    }

    __device__ void load(uint32_t lane_weights, int block, int k) {
      cuda::load_matrices(words, lane_weights + block * cuda::kWarpgroupWarps * S::kStripBytes +
                                     k / kUnitDepth * kUnitBytes);
    }

    __device__ void decode(const WgmmaParams&, int step, uint32_t (&a)[4]) const {
      decode_step(words[2 * step], words[2 * step + 1], a);
    }
  };

  template <int kSign, int kSums>
  __device__ static void multiply(float (&sums)[kSums], const uint32_t (&a)[4], uint64_t x,
                                  bool accumulate) {
    cuda::wgmma<kSign>(sums, a, x, accumulate);
  }
};

}  // namespace paddle_tune::fp8int4
