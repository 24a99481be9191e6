// The three warps that feed the block-scaled kernel. Each waits on memory in its own way, so they
// are apart: none holds up another.
#pragma once

#include "fp8_block/gpu/block.cuh"

namespace paddle_tune::fp8_block {

constexpr int kStageArrivals = 2;  // The operands' and the scales'.

// Finds the block's tiles, ahead of the other warps.
template <class B>
__device__ __forceinline__ void find_work(const B& block) {
  const Params& p = block.p;
  WorkQueue queue = block.work_queue();
  Schedule<B::kTokens, B::kChannels> schedule(p, block.rank_m, block.rank_n);
  if (p.args.problem.layout != Layout::kDense) {
    cuda::wait_for_previous_kernel();
    cuda::let_next_kernel_start();
  }
  Work work;
#pragma unroll 1
  do {
    work = schedule.next();
    queue.push(work);
  } while (work.tokens >= 0);
}

template <class B>
__device__ __forceinline__ void load_operands(const B& block) {
  const Params& p = block.p;
  const int first = p.depth_stages.first(block.rank_k), count = p.depth_stages.count(block.rank_k);
  const int slice_token = block.slice_along_n(B::kTokens);
  const int slice_channel = block.slice_along_m(B::kChannels);
  const uint16_t x_blocks = block.blocks_along_n(), weight_blocks = block.blocks_along_m();
  const auto eviction = p.weights_read_once ? cuda::Eviction::kFirst : cuda::Eviction::kNormal;
  cuda::Pipeline pipeline = block.pipeline();
  WorkQueue queue = block.work_queue();

  // Only a dense tile is known before the previous kernel has ended.
  Work work = queue.pop();
  if (p.args.problem.layout == Layout::kDense && work.token < B::kTokens * p.cluster.m &&
      cuda::elect_one_lane()) {
    cuda::prefetch_until(block.started_barrier(), count, p.prefetch, [&](int i) {
      cuda::prefetch_box(p.weight, {(first + i) * kBlock, work.channel + slice_channel});
    });
  }
  __syncwarp();
  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();

  for (; work.tokens >= 0; work = queue.pop()) {
    const int level = B::kSwapped ? token_level(work.tokens) : 0;
    const int bytes = ((B::kSwapped ? kFewestTokens << level : B::kTokens) + B::kChannels) * kBlock;
    const int matrix = block.matrix(work);
#pragma unroll 1
    for (int k = first * kBlock; k < (first + count) * kBlock; k += kBlock, pipeline.advance()) {
      const int stage = pipeline.stage();
      const auto load_weights = [&](int channel, uint16_t blocks) {
        cuda::load_box(block.weights(stage) + channel * kBlock, p.weight,
                       {k, work.channel + channel, work.group}, pipeline.full(), blocks, eviction);
      };
      pipeline.wait_until_empty();
      if (!cuda::elect_one_lane()) continue;
      cuda::arrive_expecting(pipeline.full(), bytes);
      if (B::kSwapped || work.shares_weights) {
        load_weights(slice_channel, weight_blocks);
      } else {
        load_weights(0, 0);
        load_weights(B::kChannels / 2, 0);
      }
      cuda::load_box(block.x(stage) + slice_token * kBlock, p.x[level],
                     {k, work.token + slice_token, matrix}, pipeline.full(), x_blocks);
    }
  }
  pipeline.drain();
}

// Scales may have any strides, so they go through registers, a batch of stages at a time.
template <class B>
__device__ __forceinline__ void load_scales(const B& block) {
  constexpr int kRows = ceil_div(B::kTokens, cuda::kWarpSize), kBatch = kRows <= 2 ? 8 : 4;
  const Args& args = block.p.args;
  const int first = block.p.depth_stages.first(block.rank_k);
  const int end = block.p.depth_stages.first(block.rank_k + 1);
  const int blocks_n = ceil_div(args.problem.n, kBlock),
            blocks_k = ceil_div(args.problem.k, kBlock);
  const int lane = cuda::lane_index();
  cuda::Pipeline pipeline = block.pipeline();
  WorkQueue queue = block.work_queue();
  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();

  for (Work work; (work = queue.pop()).tokens >= 0;) {
    // Lane 4 * i + s has the weight scale of segment s in the batch's ith stage.
    const int block_n = min((work.channel + lane % 4 * kSegment) / kBlock, blocks_n - 1);
    const float* weight_scales =
        args.rhs_scales + (int64_t{work.group} * blocks_n + block_n) * blocks_k;
    const float* token_scales = args.lhs_scales + block.matrix(work) * args.scale_group_stride +
                                (work.token + lane) * args.scale_row_stride +
                                first * args.scale_block_stride;
#pragma unroll 1
    for (int batch = first; batch < end; batch += kBatch) {
      const float weight_scale = weight_scales[min(batch + lane / 4, end - 1)];
      float scales[kBatch][kRows] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i, token_scales += args.scale_block_stride) {
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          if (batch + i < end && row * cuda::kWarpSize + lane < work.tokens) {
            scales[i][row] = token_scales[row * cuda::kWarpSize * args.scale_row_stride];
          }
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i, pipeline.advance()) {
        if (batch + i == end) break;
        const int stage = pipeline.stage();
        pipeline.wait_until_empty();
        if (lane / 4 == i) {
          cuda::store_shared(block.weight_scales(stage) + lane % 4 * 4,
                             __float_as_uint(weight_scale));
        }
#pragma unroll
        for (int row = 0; row < kRows; ++row) {
          cuda::store_shared(block.token_scales(stage) + 4 * (row * cuda::kWarpSize + lane),
                             __float_as_uint(scales[i][row]));
        }
        __syncwarp();
        if (lane == 0) cuda::arrive(pipeline.full());
      }
    }
  }
}

}  // namespace paddle_tune::fp8_block
