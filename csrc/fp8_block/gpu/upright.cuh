// An upright tile's consumers: each warpgroup takes 64 tokens and all the channels.
#pragma once

#include "cuda/box_store.cuh"
#include "cuda/convert.cuh"
#include "fp8_block/gpu/block.cuh"

namespace paddle_tune::fp8_block {

template <class B>
__device__ __forceinline__ auto boxes_of(const B& block, int warp) {
  const int warpgroup = warp / cuda::kWarpgroupWarps;
  return cuda::BoxStore<cuda::kWgmmaRows, B::kChannels / kSegment, B::kBoxBuffers>(
      block.shared + block.p.shared.results, warpgroup, 1 + warpgroup);
}

constexpr int kSegmentSums = kSegment / 2;

template <class B>
__device__ __forceinline__ void store_upright(const B& block, int warp, const Work& work,
                                              const float (&totals)[B::kChannels / 2]) {
  const int lane = cuda::lane_index();
  const int row = warp % cuda::kWarpgroupWarps * 16 + lane % 16;
  const int token = work.token + warp / cuda::kWarpgroupWarps * cuda::kWgmmaRows;
  const auto boxes = boxes_of(block, warp);
  boxes.begin();
#pragma unroll
  for (int segment = 0; segment < B::kChannels / kSegment; ++segment) {
#pragma unroll
    for (int part = 0; part < kSegment / 16; ++part) {
      const float* sums = totals + segment * kSegmentSums + 8 * part;
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pairs[i] = cuda::pack_pair(sums[2 * i], sums[2 * i + 1], DType::kBFloat16);
      }
      cuda::store_matrices(boxes.address(segment, row, 32 * part + lane / 16 * 16), pairs);
    }
    boxes.send(segment, block.p.out,
               {work.channel + segment * kSegment, token, block.matrix(work)});
  }
}

// A lane's scales in one stage: those of its two tokens, and of each segment.
template <class B>
struct Scales {
  float2 tokens;
  float4 segments;

  __device__ Scales(const B& block, int stage, int token_offset)
      : tokens{__uint_as_float(cuda::load_shared(block.token_scales(stage) + token_offset)),
               __uint_as_float(cuda::load_shared(block.token_scales(stage) + token_offset + 32))},
        segments(cuda::load_shared_float4(block.weight_scales(stage))) {}

  __device__ float of_sum(int index) const {
    // A tile of whole scale blocks has the same scale in both segments of each.
    const int segment = index / kSegmentSums & (B::kChannels % kBlock ? 3 : 2);
    const float by_segment[] = {segments.x, segments.y, segments.z, segments.w};
    return by_segment[segment] * (index % 4 < 2 ? tokens.x : tokens.y);
  }
};

template <class B>
__device__ __forceinline__ void consume_upright(const B& block, cuda::Pipeline& pipeline,
                                                WorkQueue& queue, int warp, int tokens) {
  // The widest tile has room for the sums of only half its channels at a time.
  constexpr int kPasses = B::kChannels > 192 ? 2 : 1, kPassChannels = B::kChannels / kPasses;
  const int first_token = warp / cuda::kWarpgroupWarps * cuda::kWgmmaRows;
  const int stages = block.p.depth_stages.each;
  if (first_token >= tokens) {
    queue.pop();
    for (int i = 0; i < stages; ++i, pipeline.advance()) {
      pipeline.wait_until_full();
      pipeline.release(pipeline.stage());
    }
    return;
  }

  const int scales_offset = 4 * (16 * warp + cuda::lane_index() / 4);
  float totals[B::kChannels / 2] = {}, sums[kPassChannels / 2] = {};
  pipeline.wait_until_full();
  Scales<B> next(block, pipeline.stage(), scales_offset);
#pragma unroll 1
  for (int i = 0; i < stages; ++i) {
    const int stage = pipeline.stage();
    const Scales<B> scales = next;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      start_product(sums, block.describe(block.x(0) + first_token * kBlock, stage),
                    block.describe(block.weights(0) + pass * kPassChannels * kBlock, stage));
      if (pass == kPasses - 1) {
        // While the product runs.
        pipeline.advance();
        if (i + 1 < stages) {
          pipeline.wait_until_full();
          next = Scales<B>(block, pipeline.stage(), scales_offset);
        }
      }
      cuda::wgmma_wait<0>();
      cuda::pin(sums);
      if (pass == kPasses - 1) pipeline.release(stage);
#pragma unroll
      for (int j = 0; j < kPassChannels / 2; ++j) {
        const int index = pass * kPassChannels / 2 + j;
        totals[index] += sums[j] * scales.of_sum(index);
      }
      cuda::pin(totals);
    }
  }
  store_upright(block, warp, queue.pop(), totals);
}

}  // namespace paddle_tune::fp8_block
