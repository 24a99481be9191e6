// The Hopper kernel's loads, all from one warp. Its loop stays in the uniform registers, since each
// of its instructions takes a turn from the consumers that decode beside it.
#pragma once

#include "gemm/sm90/mixed_input/cta.cuh"

namespace paddle_tune::fp8int4 {

template <class S>
__device__ __forceinline__ void prefetch_weights(const Block& block, TileOrigin origin) {
  const WgmmaParams& p = block.p;
  if (origin.token >= S::kTokens * p.cluster.m) return;  // The first row of tiles fetches for all.
  const int first = p.depth_stages.first(block.rank_k), count = p.depth_stages.count(block.rank_k);
  cuda::prefetch_until(block.barriers().started(), count, p.prefetch, [&](int i) {
    const int stage = first + i;
    const cuda::Coordinates groups{origin.channel, stage * S::kStageGroups};
    S::Weights::template for_each_box<S>(
        block, stage, origin.channel,
        [&](int, cuda::Coordinates at) { cuda::prefetch_box(p.weight, at); });
    if constexpr (S::kGroupsize > 0) cuda::prefetch_box(p.scale, groups);
    if constexpr (S::kInlineZeros) cuda::prefetch_box(p.zero_points, groups);
  });
}

template <class S>
__device__ __forceinline__ void produce(const Block& block) {
  const WgmmaParams& p = block.p;
  const int slice_token = block.slice_along_n(S::kTokens);
  const uint16_t x_blocks = block.blocks_along_n(), weight_blocks = block.blocks_along_m();
  const int first = S::kCanSplit ? p.depth_stages.first(block.rank_k) : 0;
  const int end = S::kCanSplit ? p.depth_stages.first(block.rank_k + 1) : p.depth_stages.each;
  const int row_of_scales = S::kChannels * size_of(p.output.scale_dtype);
  const int stage_bytes =
      p.x_bytes + S::kWeightBytes + (S::kInlineZeros ? 2 : 1) * S::kStageGroups * row_of_scales;
  const int x_offset = slice_token * cuda::kSwizzleBytes;
  const auto eviction = p.weights_read_once ? cuda::Eviction::kFirst : cuda::Eviction::kNormal;
  cuda::Pipeline pipeline = block.pipeline();
  int position = cuda::cluster_index();
  const auto find_origin = [&] {
    const TileOrigin found = block.origin<S>(position);
    return TileOrigin{cuda::uniform(found.token), cuda::uniform(found.channel)};
  };
  TileOrigin origin = find_origin();

  prefetch_weights<S>(block, origin);
  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();
  while (true) {
    const int token = origin.token + slice_token;
#pragma unroll 1
    for (int i = first; i < end; ++i, pipeline.advance()) {
      const uint32_t x = block.stage(pipeline.stage()), weights = x + S::kXBytes;
      const uint32_t scales = weights + S::kWeightBytes, full = pipeline.full();
      pipeline.wait_until_empty();
      cuda::in_one_lane([&] {
        cuda::arrive_expecting(full, stage_bytes);
        S::Weights::template for_each_box<S>(
            block, i, origin.channel, [&](int offset, cuda::Coordinates at) {
              cuda::load_box(weights + offset, p.weight, at, full, weight_blocks, eviction);
            });
#pragma unroll
        for (int k = 0; k < S::kDepth; k += cuda::kSwizzleBytes) {
          cuda::load_box(x + k * S::kTokens + x_offset, p.x, {i * S::kDepth + k, token}, full,
                         x_blocks);
        }
        const cuda::Coordinates groups{origin.channel, i * S::kStageGroups};
        if constexpr (S::kGroupsize > 0) cuda::load_box(scales, p.scale, groups, full);
        if constexpr (S::kInlineZeros) {
          cuda::load_box(scales + p.shared.scale_bytes, p.zero_points, groups, full);
        }
      });
    }
    if constexpr (S::kZeroStages) {
      const int groups = groups_per_zero_stage(p.output.scale_dtype);
      const int zeros_end = p.zero_stages.first(block.rank_k + 1);
#pragma unroll 1
      for (int i = p.zero_stages.first(block.rank_k); i < zeros_end; ++i, pipeline.advance()) {
        const uint32_t sums = block.stage(pipeline.stage()), full = pipeline.full();
        pipeline.wait_until_empty();
        cuda::in_one_lane([&] {
          cuda::arrive_expecting(full, S::kXBytes + groups * row_of_scales);
          cuda::load_box(sums + x_offset, p.group_sums, {i * cuda::kSwizzleBytes, token}, full,
                         x_blocks);
          cuda::load_box(sums + S::kXBytes, p.zero_points, {origin.channel, i * groups}, full);
        });
      }
    }
    position += p.clusters;
    if (!S::kPersists || position >= p.raster.count()) break;
    origin = find_origin();
  }
  pipeline.drain();
}

}  // namespace paddle_tune::fp8int4
