// The Hopper kernel's loads. One thread issues them all.
#pragma once

#include "fp8int4/gpu/wgmma_block.cuh"

namespace paddle_tune::fp8int4 {

// Blocks along N share x and blocks along M share weights: each loads a slice for all of them.
template <class S>
struct Slices {
  int token, strip;
  uint16_t x_blocks, weight_blocks;

  __device__ explicit Slices(const Block& block) {
    const int across = block.p.cluster_n, down = block.p.cluster_m;
    const int first = block.sharers().first_rank;
    token = block.rank_n * S::kTokens >> block.p.log2_cluster_n;
    strip = down == 1 ? 0 : block.rank_m * (S::kChannels / kAtomSize / 2);
    x_blocks = across == 1 ? 0 : ((1 << across) - 1) << (first + block.rank_m * across);
    weight_blocks = down == 1 ? 0 : (1 | 1 << across) << (first + block.rank_n);
  }
};

template <class S>
__device__ __forceinline__ void prefetch_weights(const Block& block, TileOrigin origin, int strip) {
  const WgmmaParams& p = block.p;
  if (origin.token >= S::kTokens * p.cluster_m) return;  // The first row of tiles fetches for all.
  const int first = p.depth_stages.first(block.rank_k), count = p.depth_stages.count(block.rank_k);
  cuda::prefetch_until(block.started_barrier(), min(count, p.prefetch_stages), p.prefetch_period,
                       [&](int i) {
                         const int stage = first + i;
                         const cuda::Coordinates groups{origin.channel, stage * S::kStageGroups};
                         cuda::prefetch_box(p.weight, {stage * S::kDepth, strip});
                         if constexpr (S::kGroupsize > 0) cuda::prefetch_box(p.scale, groups);
                         if constexpr (S::kInlineZeros) cuda::prefetch_box(p.zero_points, groups);
                       });
}

template <class S>
__device__ __forceinline__ void produce(const Block& block) {
  const WgmmaParams& p = block.p;
  const Slices<S> slices(block);
  const int first = p.depth_stages.first(block.rank_k),
            end = p.depth_stages.first(block.rank_k + 1);
  const int row_of_scales = S::kChannels * size_of(p.output.scale_dtype);
  const int stage_bytes =
      S::kXBytes + S::kWeightBytes + (S::kInlineZeros ? 2 : 1) * S::kStageGroups * row_of_scales;
  const int x_offset = slices.token * cuda::kSwizzleBytes;
  const auto eviction = p.knob_evict ? cuda::Eviction::kFirst : cuda::Eviction::kNormal;
  cuda::Pipeline pipeline = block.pipeline();
  int position = block.cluster;
  TileOrigin origin = block.origin<S>(position);

  prefetch_weights<S>(block, origin, origin.channel / kAtomSize + slices.strip);
  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();
  while (true) {
    const int token = origin.token + slices.token;
#pragma unroll 1
    for (int i = first; i < end; ++i, pipeline.advance()) {
      const uint32_t x = block.stage(pipeline.stage()), weights = x + S::kXBytes;
      const uint32_t scales = weights + S::kWeightBytes, full = pipeline.full();
      pipeline.wait_until_empty();
      cuda::arrive_expecting(full, stage_bytes);
      cuda::load_box(weights + slices.strip * S::kStripBytes, p.weight,
                     {i * S::kDepth, origin.channel / kAtomSize + slices.strip}, full,
                     slices.weight_blocks, eviction);
#pragma unroll
      for (int k = 0; k < S::kDepth; k += cuda::kSwizzleBytes) {
        cuda::load_box(x + k * S::kTokens + x_offset, p.x, {i * S::kDepth + k, token}, full,
                       slices.x_blocks);
      }
      const cuda::Coordinates groups{origin.channel, i * S::kStageGroups};
      if constexpr (S::kGroupsize > 0) cuda::load_box(scales, p.scale, groups, full);
      if constexpr (S::kInlineZeros) {
        cuda::load_box(scales + p.shared.scale_bytes, p.zero_points, groups, full);
      }
    }
    if constexpr (S::kZeroStages) {
      const int zeros_end = p.zero_stages.first(block.rank_k + 1);
#pragma unroll 1
      for (int i = p.zero_stages.first(block.rank_k); i < zeros_end; ++i, pipeline.advance()) {
        const uint32_t sums = block.stage(pipeline.stage()), full = pipeline.full();
        pipeline.wait_until_empty();
        cuda::arrive_expecting(full, S::kXBytes + kGroupsPerZeroStage * row_of_scales);
        cuda::load_box(sums + x_offset, p.group_sums, {i * cuda::kSwizzleBytes, token}, full,
                       slices.x_blocks);
        cuda::load_box(sums + S::kXBytes, p.zero_points, {origin.channel, i * kGroupsPerZeroStage},
                       full);
      }
    }
    position += p.clusters;
    if (!S::kPersists || position >= p.raster.count()) break;
    origin = block.origin<S>(position);
  }
  pipeline.drain();
}

}  // namespace paddle_tune::fp8int4
