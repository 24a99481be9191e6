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

template <class B>
__device__ __forceinline__ void consume_upright(const B& block, cuda::Pipeline& pipeline, int warp,
                                                const Work& work) {
  // The widest tile has room for the sums of only half its channels at a time.
  constexpr int kPasses = B::kChannels > 192 ? 2 : 1, kPassChannels = B::kChannels / kPasses;
  const int first_token = warp / cuda::kWarpgroupWarps * cuda::kWgmmaRows;
  const int stages = block.p.depth_stages.each;
  if (first_token >= work.tokens) {
    for (int i = 0; i < stages; ++i, pipeline.advance()) {
      pipeline.wait_until_full();
      __syncwarp();
      pipeline.release(pipeline.stage());
    }
    return;
  }

  const int scales_offset = 4 * (16 * warp + cuda::lane_index() / 4);
  float totals[B::kChannels / 2] = {}, sums[kPassChannels / 2] = {};
#pragma unroll 1
  for (int i = 0; i < stages; ++i, pipeline.advance()) {
    const int stage = pipeline.stage();
    float2 token_scales;
    float4 weight_scales;
    pipeline.wait_until_full();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      start_product(sums, block.x(stage) + first_token * kBlock,
                    block.weights(stage) + pass * kPassChannels * kBlock);
      if (pass == 0) {
        const uint32_t scales = block.token_scales(stage) + scales_offset;
        token_scales = {__uint_as_float(cuda::load_shared(scales)),
                        __uint_as_float(cuda::load_shared(scales + 32))};
        weight_scales = cuda::load_shared_float4(block.weight_scales(stage));
      }
      cuda::wgmma_wait<0>();
      cuda::pin(sums);
      if (pass == kPasses - 1) pipeline.release(stage);
      const float by_segment[] = {weight_scales.x, weight_scales.y, weight_scales.z,
                                  weight_scales.w};
#pragma unroll
      for (int j = 0; j < kPassChannels / 2; ++j) {
        const int index = pass * kPassChannels / 2 + j;
        const float scale =
            by_segment[index / kSegmentSums] * (j % 4 < 2 ? token_scales.x : token_scales.y);
        totals[index] += sums[j] * scale;
      }
      cuda::pin(totals);
    }
  }
  store_upright(block, warp, work, totals);
}

}  // namespace paddle_tune::fp8_block
