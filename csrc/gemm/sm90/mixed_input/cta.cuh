// What every warp of the mixed-input kernel knows: its tile's shape and its CTA's place.
#pragma once

#include "cuda/pipeline.cuh"
#include "cuda/wgmma.cuh"
#include "gemm/formats/int4/decode.cuh"
#include "gemm/sm90/mixed_input/group_sums.h"
#include "gemm/sm90/mixed_input/params.h"
#include "gemm/sm90/mixed_input/tiles.h"

namespace paddle_tune::gemm::mixed_input {

// A compiled instance: one of its tiles, a weight format and a scale mode.
template <int kIndex, class WeightFormat, int kGroupsizeOrZero, bool kZerosInLoop>
struct Shape {
  using Weights = WeightFormat;  // See formats/sm90/weights.cuh.

  static constexpr Tile kTile = Weights::kTiles[kIndex].holding(Weights::kXType, Weights::kBits);
  static constexpr int kWarpgroupsN = kTile.warpgroups_n, kWarpgroupsK = kTile.warpgroups_k;
  static constexpr int kMmaTiles = kTile.mma_tiles, kChannels = kTile.channels();
  static constexpr int kTokens = kTile.tokens, kChunks = kTokens / kChunkTokens;
  static constexpr int kSums = kTokens / 2;  // Of one MMA tile, in one thread.
  static constexpr int kTokenStep = kTile.adaptive ? kWidthStep : kTokens;
  static constexpr bool kHasHalves = false, kAdaptive = kTile.adaptive;
  static constexpr uint32_t kWidthMask = kTile.widths();
  static constexpr int kWidths = kTile.width_count(), kSlotVectorBytes = kTile.slot_vector_bytes();
  static constexpr int kStageK = kTile.stage_k(), kStageValues = kTile.stage_values();
  static constexpr int kXBytes = kTile.x_bytes(), kWeightBytes = kTile.weight_bytes();
  static constexpr int kStripBytes = kWeightBytes / (kChannels / kStripChannels);
  static constexpr int kConsumerWarps = kTile.consumer_warps();
  static constexpr int kThreads = kTile.threads(), kResident = kTile.resident;
  static constexpr bool kNarrow = kTile.is_narrow();
  static constexpr bool kPersists = kTile.persists(), kCanSplit = kTile.can_split();
  // Whether a cluster's CTAs can multicast these: see why_unusable.
  static constexpr bool kSharesX = !kAdaptive || !kNarrow, kSharesWeights = !kAdaptive;
  static constexpr bool kKeepsOwnPart = kTile.keeps_own_part();
  static constexpr int kBoxTokens = kTile.box_tokens();
  static constexpr int kBoxes = kTile.boxes(), kBoxBuffers = kTile.box_buffers();
  static constexpr bool kMovesRegisters = kTile.moves_registers();
  static constexpr int kProducerRegisters = kTile.producer_registers();
  static constexpr int kConsumerRegisters = kTile.consumer_registers();
  static constexpr bool kOverlapsDecode = kConsumerRegisters >= (kAdaptive ? 72 : 64);
  static constexpr int kGroupsize = kGroupsizeOrZero;
  // A stage has a row of scales for this many values of K, unless it is 0.
  static constexpr int kScaleK = kGroupsize ? kGroupsize : Weights::kDecodeScales.k;
  static constexpr int kDecodeScaleBytes = Weights::kDecodeScales.bytes;
  static constexpr int kScaleRows = kScaleK ? kStageValues / kScaleK : 0;
  static constexpr bool kInlineZeros = kZerosInLoop;
  static constexpr bool kActivates = Weights::kActivates, kSorts = kActivates && kTile.can_sort();
  static constexpr bool kZeroStages = kGroupsize > 0 && !kNarrow;

  // The registers that a consumer has left beside this many sets of an MMA tile's sums.
  static constexpr int spare_registers(int sets, int sums) {
    return kConsumerRegisters - sets * sums;
  }
};

template <class S>
using Unit = typename S::Weights::template Unit<S>;

struct Cta : cuda::ClusterPlace {
  const Params& p;
  uint32_t shared;

  __device__ Cta(const Params& params, uint32_t shared_base)
      : ClusterPlace(params.cluster), p(params), shared(shared_base) {}

  __device__ CtaPlace place() const { return {cuda::cluster_index(), rank_m, rank_n}; }
  __device__ cuda::Barriers barriers() const { return {shared + p.shared.barriers}; }
  template <class S>
  __device__ cuda::Pipeline pipeline() const {
    return {barriers().ring, p.stages, S::kSharesX ? sharers() : 1};
  }
  __device__ uint32_t stage(int index) const { return shared + index * p.shared.stage_bytes; }

  template <class S>
  __device__ bool has_groups() const {
    return S::Weights::kHasRunTimeGroups ? p.group_bytes > 0 : S::kScaleK > 0;
  }

  template <class S>
  __device__ bool is_gated() const {
    return S::kActivates && p.output.is_gated;
  }

  // With each stage.
  template <class S>
  __device__ bool loads_zero_points() const {
    return S::kInlineZeros || (S::Weights::kHasZeroPoints && p.has_zero_points);
  }

  // With 16-bit x, the output has its type.
  template <class S>
  __device__ DType out_dtype() const {
    return S::Weights::kXType == DType::kFloat8E4M3 ? p.output.dtype : S::Weights::kXType;
  }

  // A split-K store that reuses the stages waits until the whole cluster is done with them.
  __device__ bool meets_before_split_k() const { return p.cluster.k > 1 && p.shared.results == 0; }
};

// A consumer warp's place in its CTA.
template <class S>
struct Consumer {
  int warp, warpgroup_n, warpgroup_k;
  int weights_offset, first_channel;

  __device__ explicit Consumer(int warp_index)
      : warp(warp_index),
        warpgroup_n(warp_index / cuda::kWarpgroupWarps % S::kWarpgroupsN),
        warpgroup_k(S::kWarpgroupsK == 1 ? 0
                                         : warp_index / cuda::kWarpgroupWarps / S::kWarpgroupsN),
        weights_offset(Unit<S>::offset(strip(0))),
        first_channel(channel(0)) {}

  __device__ int strip(int mma_tile) const {
    return (warpgroup_n * S::kMmaTiles + mma_tile) * cuda::kWarpgroupWarps +
           warp % cuda::kWarpgroupWarps;
  }
  __device__ int channel(int mma_tile) const {
    return strip(mma_tile) * kStripChannels + lane_channel();
  }
};

// By every warp, before the CTA synchronises.
template <class S>
__device__ __forceinline__ void set_up(const Cta& cta, int warp, int gathering_warps = 0) {
  const Params& p = cta.p;
  cuda::in_one_lane([&] {
    if (warp == S::kConsumerWarps) {
      cuda::prefetch_map(p.weight);
      if constexpr (!S::kAdaptive) cuda::prefetch_map(p.x);
      if (cta.has_groups<S>()) cuda::prefetch_map(p.scale);
      if (cta.loads_zero_points<S>()) cuda::prefetch_map(p.zero_points);
      cta.barriers().init_others();
    } else if (warp < S::kConsumerWarps) {
      cta.pipeline<S>().init(warp, S::kConsumerWarps, 1 + gathering_warps * cuda::kWarpSize,
                             S::kConsumerWarps / S::kWarpgroupsK);
    }
  });
  if constexpr (S::Weights::kDecodeScales.constant_bytes > 0) {
    if (warp == S::kConsumerWarps - 1) S::Weights::write_constants(cta.shared + p.shared.constants);
  }
  if (S::kInlineZeros && warp == S::kConsumerWarps - 1) {
    const float ones = __uint_as_float(kFourOnes);
    for (int at = 16 * cuda::lane_index(); at < kOnesBytes; at += 16 * cuda::kWarpSize) {
      cuda::store_shared(cta.shared + p.shared.constants + at, float4{ones, ones, ones, ones});
    }
    cuda::expose_stores_to_tma();
  }
}

}  // namespace paddle_tune::gemm::mixed_input
