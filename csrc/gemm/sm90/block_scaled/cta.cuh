// What every warp of the block-scaled kernel knows: its tile's shape and its shared memory.
#pragma once

#include "cuda/pipeline.cuh"
#include "cuda/wgmma.cuh"
#include "gemm/scheduler/contiguous.cuh"
#include "gemm/scheduler/experts.cuh"
#include "gemm/sm90/block_scaled/tiles.h"
#include "gemm/sm90/work_queue.cuh"

namespace paddle_tune::gemm::block_scaled {

// An unswapped tile has a second kernel, kOffsets, for the offsets layout. That one clips its TMA
// stores and arrives with every lane (see cuda::Pipeline). Choosing either at run time would slow
// the other layouts.
template <int kIndex, bool kOffsets, bool kActivating = false, bool kGathering = false>
struct Cta : cuda::ClusterPlace {
  static constexpr bool kActivates = kActivating, kGathers = kGathering;
  static constexpr Tile kTile = kTiles[kIndex];
  static constexpr bool kSwapped = kTile.swapped, kMovesRegisters = kTile.moves_registers();
  static constexpr int kTokens = kTile.tokens, kChannels = kTile.channels;
  static constexpr int kConsumerWarps = kTile.warpgroups() * cuda::kWarpgroupWarps;
  static constexpr int kThreads = kTile.threads(), kResident = kTile.resident;
  static constexpr int kStageBytes = kTile.stage_bytes(), kScaleBytes = kTile.scale_bytes();
  static constexpr int kWeightScaleBytes = kTile.weight_scale_bytes();
  static constexpr int kSegment = kTile.segment(), kSegments = kChannels / kSegment;
  static constexpr int kMostPasses = kTile.has_halves() ? 2 : 1;
  static constexpr bool kHasHalves = kTile.has_halves() && !kActivates;  // A gate needs its up.
  static constexpr int kTokenStep = kTokens;
  static constexpr bool kSharesWeights = !kSwapped;
  static constexpr int kBoxBuffers = kTile.boxes;
  static constexpr int kArrivingLanes = kSwapped || kOffsets ? cuda::kWarpSize : 1;

  const Params& p;
  uint32_t shared;

  __device__ Cta(const Params& params, uint32_t shared_base)
      : ClusterPlace(params.cluster), p(params), shared(shared_base) {}

  __device__ cuda::Barriers barriers() const { return {shared + p.shared.barriers}; }
  __device__ cuda::Pipeline pipeline() const {
    return {barriers().ring, p.stages, sharers(), kArrivingLanes};
  }

  __device__ uint32_t x(int stage) const { return shared + stage * kStageBytes; }
  __device__ uint32_t weights(int stage) const { return x(stage) + kTokens * kBlock; }
  __device__ uint32_t weight_scales(int stage) const {
    return shared + p.shared.scales + stage * kScaleBytes;
  }
  __device__ uint32_t token_scales(int stage) const {
    return weight_scales(stage) + kWeightScaleBytes;
  }

  // The descriptor of what lies at `address` in the first stage, in this one.
  __device__ static uint64_t describe(uint32_t address, int stage) {
    return cuda::advance_tile_by_units(cuda::describe_tile(address), stage * (kStageBytes / 16));
  }

  __device__ WorkQueue work_queue() const {
    return WorkQueue(barriers().ring + cuda::kAllBarrierBytes, kArrivingLanes);
  }

  // Calls use(scheduler) with the one for the call's row layout.
  template <class Use>
  __device__ __forceinline__ void with_scheduler(Use use) const {
    const CtaPlace place{cuda::cluster_index(), rank_m, rank_n};
    if constexpr (kOffsets) return with_expert_scheduler<Cta>(p, place, use);
    if constexpr (kTokens == kContiguousRows && !kActivates) {
      if (p.routing.layout == RowLayout::kContiguous)
        return use(ContiguousScheduler<Cta>(p, place));
    }
    gemm::with_scheduler<Cta>(p, place, use);
  }

  __device__ static bool is_half(const Work& work) { return kHasHalves && work.is_half; }
  __device__ static int channels(const Work& work) { return kChannels >> is_half(work); }
  __device__ const CUtensorMap& weight_map(const Work& work) const {
    return is_half(work) ? p.half_weight : p.weight;
  }

  // The row of the expert's weights for this channel of the tile.
  __device__ int weight_row(const Work& work, int channel) const {
    if constexpr (!kActivates) return work.channel + channel;
    const int first_up = static_cast<int>(p.args.problem.n) / 2;
    return work.channel / 2 + channel + (channel < kBlock ? 0 : first_up - kBlock);
  }

  // The output moves in 16-bit columns. Activated, each has two e4m3 values, from four channels.
  __device__ static int out_columns(int channels) { return kActivates ? channels / 4 : channels; }

  // Where a box of the tile goes in the output, from this row of the tile on.
  __device__ cuda::Coordinates out_at(const Work& work, int channel, int row) const {
    if constexpr (!kOffsets) return {channel, work.token + row, matrix(work)};
    return cuda::clipped_rows(channel, work.token + row, work.tokens - row, kTokens);
  }

  // Which of the matrices of lhs and out.
  __device__ int matrix(const Work& work) const {
    return p.routing.layout == RowLayout::kMasked ? work.expert : 0;
  }
};

// A swapped tile multiplies kFewestTokens << level tokens.
__device__ __forceinline__ int token_level(int tokens) {
  return (tokens > kFewestTokens) + (tokens > 2 * kFewestTokens) + (tokens > 4 * kFewestTokens);
}

// sums = a * b over one stage, left running.
template <int kSums>
__device__ __forceinline__ void start_product(float (&sums)[kSums], uint64_t a_tile,
                                              uint64_t b_tile) {
  cuda::pin(sums);
  cuda::wgmma_fence();
#pragma unroll
  for (int k = 0; k < kBlock; k += cuda::kWgmmaK) {
    cuda::wgmma(sums, cuda::advance_tile(a_tile, k), cuda::advance_tile(b_tile, k), k > 0);
  }
  cuda::wgmma_commit();
}

}  // namespace paddle_tune::gemm::block_scaled
