// What the Hopper mixed-input kernels ask of a weight format. A format derives from PackedWeights,
// replaces the members that differ, and adds kFormat and a Unit: see int4/sm90/weights.cuh.
#pragma once

#include "cuda/hopper.cuh"
#include "cuda/launch.h"
#include "cuda/wgmma.cuh"
#include "gemm/formats/atom.h"
#include "gemm/fragment.cuh"
#include "gemm/sm90/mixed_input/tiles.h"

namespace paddle_tune::gemm::mixed_input {

// In the members, S is the kernel's Shape.
template <DType kX, int kWeightBits>
struct PackedWeights {
  static constexpr DType kXType = kX;
  static constexpr int kBits = kWeightBits;
  static constexpr auto& kTiles = kTilesForFp8;
  static constexpr bool kNeedsPromotion = kX == DType::kFloat8E4M3;  // Its wgmma truncates sums.
  static constexpr bool kPromotesOften = true;   // Else it always runs with fast_accum.
  static constexpr bool kMulticasts = true;      // Whether CTAs along M can share its loads.
  static constexpr bool kHasZeroPoints = false;  // That its decode subtracts.
  static constexpr int kDecodeClocks = 18;       // What a wgmma's decode adds to a main loop.
  static constexpr int kUnitXBytes = 64;         // Of a row of x, for one load of weights.
  // For the shortest groups that it takes; decode_scales() gives those of a call.
  static constexpr DecodeScales kDecodeScales = {};
  static constexpr bool kHasRunTimeGroups = false;
  static constexpr bool kActivates = false;          // Whether its kernels have the gated store.
  static constexpr bool kTakesWarpProducts = false;  // See mainloop/warp_products.cuh.

  static constexpr DecodeScales decode_scales(int /*groupsize*/) { return kDecodeScales; }
  // A decoded weight is the true one over this.
  static constexpr float divisor(int /*groupsize*/) { return 1; }
  // `groupsize` is that of the sums that the main loop scales, or 0.
  static constexpr bool has_tile(const Tile& tile, int groupsize) { return tile.serves(groupsize); }

  // A strip of 16 channels is a row of 8-byte elements. For a gated store, the gates and the ups
  // are two matrices, and CTAs along M take one each.
  static CUtensorMap weight_map(const Args& args, const Tile& tile, int cluster_m) {
    const Problem& problem = args.problem;
    const int halves = args.fusion.activates ? 2 : 1;
    cuda::Matrices strips{args.weight, 8, problem.k * kBits / 4, problem.n / kAtomSize / halves,
                          problem.experts * halves};
    strips.box_matrices = std::max(halves / cluster_m, 1);
    return cuda::make_tensor_map(strips, tile.stage_values() * kBits / 4,
                                 tile.channels() / kAtomSize / std::max(halves, cluster_m), false);
  }

  // Calls move(offset in the stage's weights, coordinates) for each box of a stage that this CTA
  // loads. `slice` is the first of the tile's strips that fall to it.
  template <class S, class Move>
  __device__ static void for_each_box(int stage, int channel, int slice, Move move) {
    static_assert(S::kStripBytes / 8 <= 256, "TMA takes no wider box");
    move(slice * S::kStripBytes,
         cuda::Coordinates{stage * (S::kStripBytes / 8), channel / kAtomSize + slice});
  }

  // A lane's words of kMatrices matrices, as a base for the format's Unit.
  template <class S, int kMatrices = 4>
  struct Words {
    uint32_t words[kMatrices / 4][4];

    // Where the lane's reads start in a stage's weights.
    __device__ static int offset(int strip) {
      return strip * S::kStripBytes + cuda::lane_index() * 16;
    }

    // `k` counts bytes of x, and Stage is the kernel's StageView.
    template <class Stage>
    __device__ void load(const Stage& stage, int mma_tile, int k) {
      const int first =
          mma_tile * cuda::kWarpgroupWarps * S::kStripBytes + k * S::kStripBytes / S::kStageK;
#pragma unroll
      for (int i = 0; i < kMatrices / 4; ++i) {
        cuda::load_matrices(words[i], stage.lane_weights + first + 4 * i * kMatrixBytes);
      }
    }

    // What the decode needs from shared memory once load() has landed. A main loop calls it early.
    template <class Stage>
    __device__ void prepare(const Stage&) {}

    __device__ const uint32_t* word(int index) const { return words[index / 4] + index % 4; }
  };

  // A 16-bit product always accumulates, and never subtracts.
  template <int kSign, int kSums>
  __device__ static void multiply(float (&sums)[kSums], const uint32_t (&a)[4], uint64_t x,
                                  bool accumulate) {
    if constexpr (kX == DType::kFloat16) {
      cuda::wgmma_float16(sums, a, x);
    } else if constexpr (kX == DType::kBFloat16) {
      cuda::wgmma_bfloat16(sums, a, x);
    } else {
      cuda::wgmma<kSign>(sums, a, x, accumulate);
    }
  }
};

}  // namespace paddle_tune::gemm::mixed_input
