// What every warp of the Hopper kernel knows: its tile's shape and its block's place.
#pragma once

#include "cuda/pipeline.cuh"
#include "cuda/wgmma.cuh"
#include "gemm/fragments.cuh"
#include "gemm/sm90/mixed_input/group_sums.h"
#include "gemm/sm90/mixed_input/params.h"
#include "gemm/sm90/mixed_input/tiles.h"

namespace paddle_tune::fp8int4 {

template <int kIndex, int kGroupsizeOrZero, bool kZerosInLoop, class WeightFormat>
struct Shape {
  using Weights = WeightFormat;  // See wgmma_int4.cuh.
  static constexpr WgmmaTile kTile = kWgmmaTiles[kIndex];
  static constexpr int kGroupsN = kTile.groups_n, kGroupsK = kTile.groups_k;
  static constexpr int kBlocks = kTile.blocks, kChannels = kTile.channels();
  static constexpr int kTokens = kTile.tokens, kChunks = kTokens / kChunkTokens;
  static constexpr int kSums = kTokens / 2;  // Of one block, in one thread.
  static constexpr int kDepth = kTile.stage_depth();
  static constexpr int kXBytes = kTile.x_bytes(), kWeightBytes = kTile.weight_bytes();
  static constexpr int kStripBytes = kDepth / kAtomSize * kAtomBytes;
  static constexpr int kConsumerWarps = kTile.consumer_warps();
  static constexpr int kThreads = kTile.threads(), kResident = kTile.resident;
  static constexpr bool kNarrow = kTile.is_narrow();
  static constexpr bool kPersists = kTile.persists(), kCanSplit = kTile.can_split();
  static constexpr int kBoxTokens = kTile.box_tokens();
  static constexpr int kBoxes = kTile.boxes(), kBoxBuffers = kTile.box_buffers();
  static constexpr bool kMovesRegisters = kTile.moves_registers();
  static constexpr int kProducerRegisters = kTile.producer_registers();
  static constexpr int kConsumerRegisters = kTile.consumer_registers();
  static constexpr bool kOverlapsDecode = kConsumerRegisters >= 64;
  static constexpr bool kTwoSetsFit = kTile.holds_two_sets_of_sums();
  static constexpr bool kFillsRegisters =
      2 * kBlocks * kSums + 32 == kConsumerRegisters && kMovesRegisters;
  // Whether a stage's first weights have room beside the last product of the stage before.
  static constexpr bool kReadsAhead = !kNarrow && (kBlocks + 1) * kSums + 40 <= kConsumerRegisters;
  static constexpr int kGroupsize = kGroupsizeOrZero;
  static constexpr int kStageGroups = kGroupsize ? kDepth / kGroupsize : 0;
  static constexpr bool kInlineZeros = kZerosInLoop;
  static constexpr bool kZeroStages = kGroupsize > 0 && !kNarrow;
};

template <class S>
using Unit = typename S::Weights::template Unit<S>;

struct TileOrigin {
  int token, channel;
};

struct Block : cuda::ClusterPlace {
  const WgmmaParams& p;
  uint32_t shared;

  __device__ Block(const WgmmaParams& params, uint32_t shared_base)
      : ClusterPlace(params.cluster), p(params), shared(shared_base) {}

  __device__ cuda::Barriers barriers() const { return {shared + p.shared.barriers}; }
  __device__ cuda::Pipeline pipeline() const { return {barriers().ring, p.stages, sharers()}; }
  __device__ uint32_t stage(int index) const { return shared + index * p.shared.stage_bytes; }

  template <class S>
  __device__ TileOrigin origin(int position) const {
    const cuda::TileIndex tile = p.raster.at(position);
    return {(tile.m * p.cluster.m + rank_m) * S::kTokens,
            (tile.n * p.cluster.n + rank_n) * S::kChannels};
  }

  // A split sum that reuses the stages waits until the whole cluster is done with them.
  __device__ bool meets_before_split_sum() const {
    return p.cluster.k > 1 && p.shared.results == 0;
  }
};

// A consumer warp's place in its block.
template <class S>
struct Consumer {
  int warp, group_n, group_k;
  int weights_offset;

  __device__ explicit Consumer(int warp_index)
      : warp(warp_index),
        group_n(warp_index / cuda::kWarpgroupWarps % S::kGroupsN),
        group_k(S::kGroupsK == 1 ? 0 : warp_index / cuda::kWarpgroupWarps / S::kGroupsN),
        weights_offset(Unit<S>::offset(strip(0))) {}

  __device__ int strip(int block) const {
    return (group_n * S::kBlocks + block) * cuda::kWarpgroupWarps + warp % cuda::kWarpgroupWarps;
  }
  __device__ int channel(int block) const { return strip(block) * kAtomSize + lane_channel(); }
};

}  // namespace paddle_tune::fp8int4
