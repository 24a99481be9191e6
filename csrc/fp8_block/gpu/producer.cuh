// The block-scaled kernel's loads, by one warp: a lane drives TMA, and all lanes copy scales, which
// may have any strides and so cannot go through TMA.
#pragma once

#include "fp8_block/gpu/block.cuh"

namespace paddle_tune::fp8_block {

constexpr int kProducerArrivals = 1 + cuda::kWarpSize;

// A lane's share of a tile's scales.
template <class B>
class ScaleCopier {
 public:
  __device__ ScaleCopier(const B& block, const Work& work, int first_stage)
      : block_(block), lane_(cuda::lane_index()), tokens_left_(work.tokens - lane_) {
    const Args& args = block.p.args;
    const int blocks_n = ceil_div(args.problem.n, kBlock),
              blocks_k = ceil_div(args.problem.k, kBlock);
    const int block_n = min((work.channel + lane_ * kSegment) / kBlock, blocks_n - 1);
    weight_scale_ =
        args.rhs_scales + (int64_t{work.group} * blocks_n + block_n) * blocks_k + first_stage;
    token_scale_ = args.lhs_scales + block.matrix(work) * args.scale_group_stride +
                   (work.token + lane_) * args.scale_row_stride +
                   first_stage * args.scale_block_stride;
  }

  // Padding rows keep whatever the stage held; their results are unspecified.
  __device__ void copy_next(int stage) {
    const Args& args = block_.p.args;
    if (lane_ < B::kChannels / kSegment) {
      cuda::copy_async<4>(block_.weight_scales(stage) + 4 * lane_, weight_scale_);
    }
#pragma unroll
    for (int row = 0; row < B::kTokens; row += cuda::kWarpSize) {
      if (row < tokens_left_) {
        cuda::copy_async<4>(block_.token_scales(stage) + 4 * (row + lane_),
                            token_scale_ + row * args.scale_row_stride);
      }
    }
    ++weight_scale_;
    token_scale_ += args.scale_block_stride;
  }

 private:
  const B& block_;
  int lane_, tokens_left_;
  const float *weight_scale_, *token_scale_;
};

template <class B>
__device__ __forceinline__ void produce(const B& block) {
  const Params& p = block.p;
  const int first = p.depth_stages.first(block.rank_k), count = p.depth_stages.count(block.rank_k);
  const int slice_token = block.slice_along_n(B::kTokens),
            slice_channel = block.slice_along_m(B::kChannels);
  const auto eviction = p.weights_read_once ? cuda::Eviction::kFirst : cuda::Eviction::kNormal;
  cuda::Pipeline pipeline = block.pipeline();
  Schedule<B::kTokens, B::kChannels> schedule(p, block.rank_m, block.rank_n);

  // Only a dense tile is known before the previous kernel has ended.
  Work work;
  const bool dense = p.args.problem.layout == Layout::kDense;
  if (dense) {
    work = schedule.next();
    if (work.token < B::kTokens * p.cluster.m && cuda::elect_one_lane()) {
      cuda::prefetch_until(block.started_barrier(), count, p.prefetch, [&](int i) {
        cuda::prefetch_box(p.weight, {(first + i) * kBlock, work.channel + slice_channel});
      });
    }
    __syncwarp();
  }
  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();
  if (!dense) work = schedule.next();

  for (; work.tokens >= 0; work = schedule.next()) {
    ScaleCopier<B> scales(block, work, first);
    const int level = B::kSwapped ? token_level(work.tokens) : 0;
    const int bytes = ((B::kSwapped ? kFewestTokens << level : B::kTokens) + B::kChannels) * kBlock;
#pragma unroll 1
    for (int i = first; i < first + count; ++i, pipeline.advance()) {
      const int stage = pipeline.stage();
      pipeline.wait_until_empty();
      if (cuda::elect_one_lane()) {
        if (i == first) block.write_work(stage, work);
        cuda::arrive_expecting(pipeline.full(), bytes);
        cuda::load_box(block.weights(stage) + slice_channel * kBlock, p.weight,
                       {i * kBlock, work.channel + slice_channel, work.group}, pipeline.full(),
                       block.blocks_along_m(), eviction);
        cuda::load_box(block.x(stage) + slice_token * kBlock, p.x[level],
                       {i * kBlock, work.token + slice_token, block.matrix(work)}, pipeline.full(),
                       block.blocks_along_n());
      }
      scales.copy_next(stage);
      cuda::arrive_after_async_copies(pipeline.full());
    }
  }

  pipeline.wait_until_empty();
  if (cuda::elect_one_lane()) {
    block.write_work(pipeline.stage(), work);
    cuda::arrive(pipeline.full());
  }
  cuda::arrive(pipeline.full());
  cuda::commit_async_copies();
  cuda::wait_for_async_copies<0>();
  pipeline.drain();
}

}  // namespace paddle_tune::fp8_block
