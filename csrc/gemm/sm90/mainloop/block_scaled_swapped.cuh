// A swapped tile's consumers: each warpgroup takes 64 channels, and as few tokens as will do.
#pragma once

#include "cuda/convert.cuh"
#include "gemm/sm90/block_scaled/cta.cuh"
#include "gemm/sm90/epilogue/split_k.cuh"

namespace paddle_tune::fp8_block {

// Stores a warp's 16 channels by 8 tokens. A transpose and an exchange between neighbours give
// each lane four channels of one token, and each token a whole 32-byte sector.
template <class B>
__device__ __forceinline__ void store_unit(const B& block, const Work& work, int strip, int chunk,
                                           float4 sums) {
  const Args& args = block.p.args;
  const int lane = cuda::lane_index();
  const bool odd = lane % 2;
  const uint32_t low = cuda::transpose_matrix(cuda::pack_pair(sums.x, sums.y, DType::kBFloat16));
  const uint32_t high = cuda::transpose_matrix(cuda::pack_pair(sums.z, sums.w, DType::kBFloat16));
  const uint32_t other = __shfl_xor_sync(cuda::kAllLanes, odd ? low : high, 1);
  const int token = 8 * chunk + lane / 4;
  const int channel = work.channel + 16 * strip + odd * 8 + lane % 4 / 2 * 4;
  if (token >= work.tokens || channel >= args.problem.n) return;
  const int64_t row = block.matrix(work) * args.rows + work.token + token;
  static_cast<uint2*>(args.out)[(row * args.problem.n + channel) / 4] =
      odd ? uint2{other, high} : uint2{low, other};
}

// Stores two tokens of a split sum. A lane has channels i and i + 8 of its strip, and trades one of
// them with its neighbour for two that are adjacent.
template <class B>
__device__ __forceinline__ void store_pair(const B& block, const Work& work, int strip, int token,
                                           float4 sums) {
  const int64_t n = block.p.args.problem.n;
  const int lane = cuda::lane_index();
  const bool odd = lane % 2;
  const uint32_t low = cuda::pack_pair(sums.x, sums.y, DType::kBFloat16);
  const uint32_t high = cuda::pack_pair(sums.z, sums.w, DType::kBFloat16);
  const uint32_t other = __shfl_xor_sync(cuda::kAllLanes, odd ? low : high, 1);
  const uint32_t first = odd ? other : low, second = odd ? high : other;
  const int channel = work.channel + 16 * strip + odd * 8 + lane % 8 / 2 * 2;
  if (channel >= n) return;
  uint32_t* pair =
      static_cast<uint32_t*>(block.p.args.out) + ((work.token + token) * n + channel) / 2;
  pair[0] = __byte_perm(first, second, 0x5410);
  if (token + 1 < work.tokens) pair[n / 2] = __byte_perm(first, second, 0x7632);
}

template <int kTokens, class B>
__device__ __forceinline__ void consume_swapped(const B& block, cuda::Pipeline& pipeline,
                                                WorkQueue& queue, int warp, int tokens) {
  if constexpr (kTokens < B::kTokens) {
    if (tokens > kTokens) return consume_swapped<2 * kTokens>(block, pipeline, queue, warp, tokens);
  }
  constexpr int kChunks = kTokens / 8;
  const Params& p = block.p;
  const int weights_offset = warp / cuda::kWarpgroupWarps * cuda::kWgmmaRows * kBlock;
  const int scales_offset = cuda::lane_index() % 4 * sizeof(float2);
  float totals[4 * kChunks] = {}, sums[4 * kChunks] = {};
#pragma unroll 1
  for (int i = p.depth_stages.count(block.rank_k); i > 0; --i, pipeline.advance()) {
    const int stage = pipeline.stage();
    pipeline.wait_until_full();
    start_product(sums, block.describe(block.weights(0) + weights_offset, stage),
                  block.describe(block.x(0), stage));
    const float weight_scale = __uint_as_float(cuda::load_shared(block.weight_scales(stage)));
    float2 scales[kChunks];
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const float2 pair =
          cuda::load_shared_float2(block.token_scales(stage) + scales_offset + 32 * chunk);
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
  if (p.cluster.k == 1) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      store_unit(block, work, warp, chunk, cuda::chunk_of(totals, chunk));
    }
    return;
  }
  const cuda::SplitSum<B::kConsumerWarps, kChunks, 1, B::kConsumerWarps> split{
      block, block.shared + p.shared.results, block.barriers().split(), p.split_run};
  if (threadIdx.x == 0) split.expect();
  split.send(0, warp, totals);
  cuda::named_barrier(1, B::kConsumerWarps * cuda::kWarpSize);
  const int strip = split.strip_received(warp);
  split.receive(warp, work.tokens,
                [&](int token, float4 sum) { store_pair(block, work, strip, token, sum); });
}

}  // namespace paddle_tune::fp8_block
