// The three warps that feed the block-scaled kernel. Each waits on memory in its own way, so they
// are apart: none holds up another.
//
// Every instruction here delays the promotion of two consumer warps, and so of their whole
// warpgroups. The loops over stages must stay short.
#pragma once

#include <type_traits>

#include "gemm/scheduler/unrouted.cuh"
#include "gemm/sm90/block_scaled/gather.cuh"

namespace paddle_tune::gemm::block_scaled {

// TMA's, and one from each lane of the warps that copy scales or gather rows.
template <class B>
constexpr int kStageArrivals = 1 + (B::kGathers ? 3 : 1) * cuda::kWarpSize;

template <class B>
__device__ __forceinline__ void prefetch_tile(const B& cta, const Work& work) {
  const Params& p = cta.p;
  // Where it is known which tiles come first for their expert, they fetch for all.
  const bool is_first = p.routing.layout == RowLayout::kContiguous ||
                        p.routing.layout == RowLayout::kOffsets ||
                        work.token < B::kTokens * p.cluster.m;
  if (!__any_sync(cuda::kAllLanes, work.tokens >= 0 && is_first)) return;
  const int first = p.k_stages.first(cta.rank_k);
  const int channel = cta.weight_row(work, cta.slice_along_m(cta.channels(work)));
  cuda::prefetch_until(
      cta.barriers().started(), p.k_stages.count(cta.rank_k), p.prefetch, [&](int i) {
        cuda::prefetch_box(cta.weight_map(work), {(first + i) * kBlock, channel, work.expert});
        if (B::kActivates && p.cluster.m == 1) {
          cuda::prefetch_box(p.weight,
                             {(first + i) * kBlock, cta.weight_row(work, kBlock), work.expert});
        }
      });
}

// Finds the CTA's tiles, ahead of the other warps. With `is_guess`, it only prefetches the first.
//
// The previous kernel may not have written the routing yet, but whatever that holds, the scheduler
// stays within bounds. So experts' first tile is found meanwhile, and kept if nothing has changed.
template <class B>
__device__ __forceinline__ void find_work(const B& cta, bool is_guess) {
  if (is_guess && !cta.p.prefetch.enabled) return;
  const auto start = [] {
    cuda::wait_for_previous_kernel();
    cuda::let_next_kernel_start();
  };
  const RowLayout layout = cta.p.routing.layout;
  bool is_early = false, is_stale;
  if (!is_guess && layout != RowLayout::kDense) {
    is_early = layout != RowLayout::kContiguous && !cta.barriers().has_started();
    if (!is_early) start();
  }
  WorkQueue queue = cta.work_queue();
  Work work;
  int routed_end;
#pragma unroll 1
  do {
    is_stale = false;
    cta.with_scheduler([&](auto scheduler) {
#pragma unroll 1
      do {
        work = scheduler.next();
        if (is_guess) break;
        if constexpr (decltype(scheduler)::kReadsRouting &&
                      !std::is_same_v<decltype(scheduler), ContiguousScheduler<B>>) {
          if (is_early) {
            start();
            is_early = false;
            is_stale = !scheduler.is_current();
            if (is_stale) break;
          }
        }
        queue.push(work);
      } while (work.tokens >= 0);
      routed_end = scheduler.routed_end();
    });
  } while (is_stale);
  if (is_guess) return prefetch_tile(cta, work);
  fill_after_tiles(routed_end, cta.p.routing, cta.p.args.out, B::out_columns(cta.p.args.problem.n));
}

template <class B>
__device__ __forceinline__ void load_operands(const B& cta) {
  const Params& p = cta.p;
  const int first = p.k_stages.first(cta.rank_k) * kBlock;
  const int end = p.k_stages.first(cta.rank_k + 1) * kBlock;
  const int slice_token = cta.slice_along_n(B::kTokens);
  const auto eviction = p.weights_read_once ? cuda::Eviction::kFirst : cuda::Eviction::kNormal;
  cuda::Pipeline pipeline = cta.pipeline();
  WorkQueue queue = cta.work_queue();

  // Inlined once for each way of sharing, so that the loop has no branch. A CTA whose partner
  // has another expert loads both halves of its weights. Gates and ups are two boxes too.
  const auto load_tile = [&](const Work& work, int weight_boxes, bool shares_weights,
                             bool shares_x) {
    const int level = B::kSwapped ? token_level(work.tokens) : 0;
    const int tokens = B::kSwapped ? kFewestTokens << level : B::kTokens;
    const int bytes = ((B::kGathers ? 0 : tokens) + cta.channels(work)) * kBlock;
    const int slice_channel = cta.slice_along_m(cta.channels(work));
    const uint16_t weight_ctas = shares_weights ? cta.ctas_along_m() : 0;
    const uint16_t x_ctas = shares_x ? cta.ctas_along_n() : 0;
    __builtin_assume(shares_weights == (weight_ctas != 0) && shares_x == (x_ctas != 0));
    OperandWarpRows<B> rows(cta, work);
#pragma unroll 1
    for (int k = first; k < end; k += kBlock, pipeline.advance()) {
      pipeline.wait_until_empty();
      cuda::in_one_lane([&] {
        cuda::arrive_expecting(pipeline.full(), bytes);
#pragma unroll
        for (int box = 0; box < weight_boxes; ++box) {
          const int channel = shares_weights ? slice_channel : box * B::kChannels / 2;
          cuda::load_box(cta.weights(pipeline.stage()) + channel * kBlock, cta.weight_map(work),
                         {k, cta.weight_row(work, channel), work.expert}, pipeline.full(),
                         weight_ctas, eviction);
        }
        if constexpr (B::kGathers) return;
        cuda::load_box(cta.x(pipeline.stage()) + slice_token * kBlock, p.x[level],
                       {k, work.token + slice_token, cta.matrix(work)}, pipeline.full(), x_ctas);
      });
      if constexpr (B::kGathers) {
        rows.copy_next(pipeline.stage());
        cuda::arrive_after_async_copies(pipeline.full());
      }
    }
  };
  const auto load_sharing = [&](const Work& work, bool shares_x) {
    if (B::kSwapped || p.cluster.m == 1)
      return load_tile(work, B::kActivates ? 2 : 1, false, shares_x);
    if (work.shares_weights) return load_tile(work, 1, true, shares_x);
    load_tile(work, 2, false, shares_x);
  };

  Work work = queue.pop();
  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();
  for (; work.tokens >= 0; work = queue.pop()) {
    if (B::kSwapped || B::kGathers || p.cluster.n == 1) {
      load_sharing(work, false);
    } else {
      load_sharing(work, true);
    }
  }
  if constexpr (B::kGathers) cuda::finish_async_copies();
  pipeline.drain();
}

// Scales may have any strides, which TMA does not take, so they are copied one by one.
template <class B>
__device__ __forceinline__ void load_tile_scales(const B& cta, const Work& work,
                                                 cuda::Pipeline& pipeline, int64_t row_stride) {
  const Args& args = cta.p.args;
  const int first = cta.p.k_stages.first(cta.rank_k);
  const int blocks_n = ceil_div(args.problem.n, kBlock);
  const int blocks_k = ceil_div(args.problem.k, kBlock);
  const int lane = cuda::lane_index();
  const int block_n = min(cta.weight_row(work, lane * B::kSegment) / kBlock, blocks_n - 1);
  const float* weight_scale =
      args.rhs_scales + (int64_t{work.expert} * blocks_n + block_n) * blocks_k + first;
  const float* token_scales = args.lhs_scales + cta.matrix(work) * args.scale_expert_stride +
                              (B::kGathers ? 0 : work.token + lane) * row_stride +
                              first * args.scale_block_stride;
  [[maybe_unused]] int sources[ceil_div(B::kTokens, cuda::kWarpSize)];
  if constexpr (B::kGathers) {
#pragma unroll
    for (int row = 0; row < B::kTokens; row += cuda::kWarpSize) {
      sources[row / cuda::kWarpSize] =
          cuda::load_past_l1_if(row + lane < work.tokens, args.sources + work.token + row + lane);
    }
  }
  ScaleWarpRows<B> rows(cta, work);
#pragma unroll 1
  for (int left = cta.p.k_stages.count(cta.rank_k); left > 0; --left, pipeline.advance()) {
    const int stage = pipeline.stage();
    pipeline.wait_until_empty();
    cuda::copy_word_async_if(lane < B::kSegments, cta.weight_scales(stage) + 4 * lane,
                             weight_scale);
    const uint32_t slot = cta.token_scales(stage) + 4 * lane;
#pragma unroll
    for (int row = 0; row < B::kTokens; row += cuda::kWarpSize) {
      const int source = B::kGathers ? sources[row / cuda::kWarpSize] : row;
      cuda::copy_word_async_if(row + lane < work.tokens, slot + 4 * row,
                               token_scales + source * row_stride);
    }
    if constexpr (B::kGathers) rows.copy_next(stage);
    cuda::arrive_after_async_copies(pipeline.full());
    ++weight_scale;
    token_scales += args.scale_block_stride;
  }
}

template <class B>
__device__ __forceinline__ void load_scales(const B& cta) {
  const int64_t row_stride = cta.p.args.scale_row_stride;
  cuda::Pipeline pipeline = cta.pipeline();
  WorkQueue queue = cta.work_queue();
  Work work = queue.pop();
  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();
  for (; work.tokens >= 0; work = queue.pop()) {
    // Column-major scales get a loop of their own, with constant offsets.
    if (B::kTokens > cuda::kWarpSize && !B::kGathers && row_stride == 1) {
      load_tile_scales(cta, work, pipeline, 1);
    } else {
      load_tile_scales(cta, work, pipeline, row_stride);
    }
  }
  cuda::finish_async_copies();
}

}  // namespace paddle_tune::gemm::block_scaled
