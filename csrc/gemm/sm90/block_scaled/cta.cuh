// What every warp of the block-scaled kernel knows: its tile's shape and its shared memory.
#pragma once

#include "cuda/pipeline.cuh"
#include "cuda/wgmma.cuh"
#include "gemm/sm90/scheduler/schedulers.cuh"

namespace paddle_tune::fp8_block {

template <int kIndex>
struct Block : cuda::ClusterPlace {
  static constexpr Tile kTile = kTiles[kIndex];
  static constexpr bool kSwapped = kTile.swapped, kMovesRegisters = kTile.moves_registers();
  static constexpr int kTokens = kTile.tokens, kChannels = kTile.channels;
  static constexpr int kConsumerWarps = kTile.warpgroups() * cuda::kWarpgroupWarps;
  static constexpr int kThreads = kTile.threads(), kResident = kTile.resident;
  static constexpr int kStageBytes = kTile.stage_bytes(), kScaleBytes = kTile.scale_bytes();
  static constexpr int kSegment = kTile.segment(), kSegments = kChannels / kSegment;
  static constexpr bool kHasHalves = kTile.has_halves();
  static constexpr int kBoxBuffers = kTile.boxes;

  const Params& p;
  uint32_t shared;

  __device__ Block(const Params& params, uint32_t shared_base)
      : ClusterPlace(params.cluster), p(params), shared(shared_base) {}

  __device__ cuda::Barriers barriers() const { return {shared + p.shared.barriers}; }
  __device__ cuda::Pipeline pipeline() const { return {barriers().ring, p.stages, sharers()}; }

  __device__ uint32_t x(int stage) const { return shared + stage * kStageBytes; }
  __device__ uint32_t weights(int stage) const { return x(stage) + kTokens * kBlock; }
  __device__ uint32_t weight_scales(int stage) const {
    return shared + p.shared.scales + stage * kScaleBytes;
  }
  __device__ uint32_t token_scales(int stage) const { return weight_scales(stage) + 16; }

  // The descriptor of what lies at `address` in the first stage, in this one.
  __device__ static uint64_t describe(uint32_t address, int stage) {
    return cuda::advance_tile_by_units(cuda::describe_tile(address), stage * (kStageBytes / 16));
  }

  __device__ WorkQueue work_queue() const {
    return WorkQueue(barriers().ring + cuda::kAllBarrierBytes);
  }

  __device__ auto schedule() const {
    return Schedule<kTokens, kChannels, kHasHalves>(p, rank_m, rank_n);
  }

  __device__ static bool is_half(const Work& work) { return kHasHalves && work.is_half; }
  __device__ static int channels(const Work& work) { return kChannels >> is_half(work); }
  __device__ const CUtensorMap& weight_map(const Work& work) const {
    return is_half(work) ? p.half_weight : p.weight;
  }

  // Which of the matrices of lhs and out.
  __device__ int matrix(const Work& work) const {
    return p.args.problem.layout == Layout::kMasked ? work.group : 0;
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
  for (int k = 0; k < kBlock; k += cuda::kWgmmaDepth) {
    cuda::wgmma(sums, cuda::advance_tile(a_tile, k), cuda::advance_tile(b_tile, k), k > 0);
  }
  cuda::wgmma_commit();
}

}  // namespace paddle_tune::fp8_block
