// Packed int4 for the Hopper mixed-input kernel. Every weight format has the members of this one.
// Their parameter S is the kernel's Shape, and Stage its StageView.
#pragma once

#include "cuda/hopper.cuh"
#include "cuda/launch.h"
#include "cuda/wgmma.cuh"
#include "gemm/formats/int4_decode.cuh"
#include "gemm/sm90/mixed_input/tiles.h"

namespace paddle_tune::gemm::mixed_input {

struct Int4 {
  static constexpr float kDivisor = kDecodedScale;  // A decoded weight is the true one over this.
  static constexpr bool kNeedsPromotion = true;     // Whether its wgmma truncates sums.
  static constexpr bool kPromotesOften = true;      // Else it always runs with fast_accum.
  static constexpr bool kTakesGroupScales = true, kHasAdaptiveTiles = true;
  static constexpr bool kMulticasts = true;  // Whether CTAs along M can share its loads.
  static constexpr int kDecodeClocks = 18;   // What a wgmma's decode adds to a main loop.
  static constexpr DecodeScales kDecodeScales = {};

  static constexpr bool has_tile(const Tile&) { return true; }

  // A strip of 16 channels has 8 bytes for each value of K.
  static CUtensorMap weight_map(const Args& args, const Tile& tile, int cluster_m) {
    const Problem& problem = args.problem;
    return cuda::make_tensor_map(
        {args.weight, 8, problem.k, problem.n / kAtomSize, problem.experts}, tile.stage_k(),
        tile.channels() / kAtomSize / cluster_m, false);
  }

  // Calls move(offset in the stage's weights, coordinates) for each box of a stage that this CTA
  // loads. `slice` is the first of the tile's strips that fall to it.
  template <class S, class Move>
  __device__ static void for_each_box(int stage, int channel, int slice, Move move) {
    move(slice * S::kStripBytes,
         cuda::Coordinates{stage * S::kStageK, channel / kAtomSize + slice});
  }

  // What a lane reads for two wgmmas of one MMA tile. `k` counts bytes of x.
  template <class S>
  struct Unit {
    uint32_t words[4];

    // Where the lane's reads start in a stage's weights.
    __device__ static int offset(int strip) {
      return strip * S::kStripBytes + cuda::lane_index() * 16;
    }

    template <class Stage>
    __device__ void load(const Stage& stage, int mma_tile, int k) {
      cuda::load_matrices(words, stage.lane_weights +
                                     mma_tile * cuda::kWarpgroupWarps * S::kStripBytes +
                                     k / kUnitK * kUnitBytes);
    }

    // What the decode needs from shared memory once load() has landed. A main loop calls it early.
    template <class Stage>
    __device__ void prepare(const Stage&) {}

    template <class Stage>
    __device__ void decode(const Stage&, int step, uint32_t (&a)[4]) const {
      decode_step(words[2 * step], words[2 * step + 1], a);
    }
  };

  template <int kSign, int kSums>
  __device__ static void multiply(float (&sums)[kSums], const uint32_t (&a)[4], uint64_t x,
                                  bool accumulate) {
    cuda::wgmma<kSign>(sums, a, x, accumulate);
  }
};

}  // namespace paddle_tune::gemm::mixed_input
