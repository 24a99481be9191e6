// The block-scaled main loop for a swapped tile: each warpgroup takes 64 channels, and as few
// tokens as will do.
#pragma once

#include "gemm/epilogue/transform.cuh"
#include "gemm/sm90/block_scaled/cta.cuh"
#include "gemm/sm90/epilogue/split_k.cuh"

namespace paddle_tune::gemm::block_scaled {

template <DType kDType, class B, int kSums>
__device__ __forceinline__ void store_swapped(const B& cta, const Work& work, int warp,
                                              const float (&totals)[kSums]) {
  const Params& p = cta.p;
  const OutputTile tile(p.args.out, static_cast<int>(p.args.problem.n), kDType,
                        cta.matrix(work) * p.routing.rows + work.token, work.tokens, work.channel);
  if (p.cluster.k == 1) return store_directly<DistantChannels>(tile, warp, totals, Unchanged{});
  const SplitK<B::kConsumerWarps, kSums / 4, 1, B::kConsumerWarps> split{
      cta, cta.shared + p.shared.results, cta.barriers().split(), p.split_run};
  if (threadIdx.x == 0) split.expect();
  split.send(0, warp, totals);
  cuda::named_barrier(1, B::kConsumerWarps * cuda::kWarpSize);
  split.template store<DistantChannels>(warp, tile, Unchanged{});
}

template <int kTokens, class B>
__device__ __forceinline__ void consume_swapped(const B& cta, cuda::Pipeline& pipeline,
                                                WorkQueue& queue, int warp, int tokens) {
  if constexpr (kTokens < B::kTokens) {
    if (tokens > kTokens) return consume_swapped<2 * kTokens>(cta, pipeline, queue, warp, tokens);
  }
  constexpr int kChunks = kTokens / 8;
  const Params& p = cta.p;
  const int weights_offset = warp / cuda::kWarpgroupWarps * cuda::kWgmmaRows * kBlock;
  const int scales_offset = cuda::lane_index() % 4 * sizeof(float2);
  float totals[4 * kChunks] = {}, sums[4 * kChunks] = {};
#pragma unroll 1
  for (int i = p.k_stages.count(cta.rank_k); i > 0; --i, pipeline.advance()) {
    const int stage = pipeline.stage();
    pipeline.wait_until_full();
    start_product(sums, cta.describe(cta.weights(0) + weights_offset, stage),
                  cta.describe(cta.x(0), stage));
    const float weight_scale = __uint_as_float(cuda::load_shared(cta.weight_scales(stage)));
    float2 scales[kChunks];
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const float2 pair =
          cuda::load_shared_float2(cta.token_scales(stage) + scales_offset + 32 * chunk);
      scales[chunk] = {pair.x * weight_scale, pair.y * weight_scale};
    }
    cuda::wgmma_wait<0>();
    cuda::pin(sums);
    pipeline.release(stage);
#pragma unroll
    for (int j = 0; j < 4 * kChunks; ++j) {
      totals[j] += sums[j] * (j % 2 ? scales[j / 4].y : scales[j / 4].x);
    }
  }

  const Work work = queue.pop();
  // One branch, in place of a choice at every conversion.
  if (__builtin_expect(p.args.out_dtype == DType::kFloat16, false)) {
    store_swapped<DType::kFloat16>(cta, work, warp, totals);
  } else {
    store_swapped<DType::kBFloat16>(cta, work, warp, totals);
  }
}

}  // namespace paddle_tune::gemm::block_scaled
