// The warps that feed the kernel with adaptive tiles: the scheduler, the producer and the
// gatherers.
#pragma once

#include "gemm/scheduler/experts.cuh"
#include "gemm/sm90/mixed_input/adaptive_cta.cuh"
#include "gemm/sm90/mixed_input/gather.cuh"
#include "gemm/sm90/mixed_input/producer.cuh"

namespace paddle_tune::gemm::mixed_input {

template <class S>
__device__ __forceinline__ void find_sources(const AdaptiveCta<S>& cta, const Work& work,
                                             int expert_row, int slot) {
  const uint32_t sources = cta.sources(slot);
  if (cta.sorts()) {
    cta.sort().find_members(work, expert_row, work.channel == 0 && cta.rank_k == 0, sources);
  } else {
#pragma unroll 2
    for (int first = 0; first < S::kTokens; first += cuda::kWarpSize) {
      const int row = first + cuda::lane_index();
      const bool is_real = row < work.tokens;
      cuda::store_shared_if(
          is_real, sources + 4 * row,
          cuda::load_past_l1_if(is_real, cta.p.fused.choices.sources + work.token + row));
    }
  }
  cuda::arrive(cta.sources_known(slot));
}

template <class S>
__device__ __forceinline__ void fetch_vectors(const AdaptiveCta<S>& cta, const Work& work,
                                              int slot) {
  const Vectors<S> vectors = cta.vectors(slot);
  const Output& out = cta.p.output;
  const int lane = cuda::lane_index();
  if (vectors.has_channel_terms()) {
#pragma unroll
    for (int piece = 0; piece < S::kChannels / 4; piece += cuda::kWarpSize) {
      vectors.fetch_channels(piece + lane, 0, S::kChannels, work.channel,
                             int64_t{work.expert} * out.n);
    }
  }
  if (out.x_scale) {
#pragma unroll 1
    for (int i = lane; i < work.tokens; i += cuda::kWarpSize) {
      vectors.fetch_x_scale(i, work.token + i);
    }
  }
  cuda::arrive_after_async_copies(cta.vectors_landed(slot));
}

// While the previous kernel runs, the first tile is found in the routing as it stands, and its
// weights are prefetched. The routing is then read again, and the tile kept if nothing has changed.
template <class S, class Scheduler>
__device__ __forceinline__ void schedule(const AdaptiveCta<S>& cta, Scheduler& scheduler) {
  const Params& p = cta.p;
  WorkQueue queue = cta.work_queue();
  bool is_early = !Scheduler::kReadsRouting || !(cta.sorts() || cta.barriers().has_started());
  const auto start = [&] {
    cuda::wait_for_previous_kernel();
    cuda::let_next_kernel_start();
    is_early = false;
  };
  const auto prefetch_and_start = [&](const Work& work) {
    if (__any_sync(cuda::kAllLanes, work.tokens >= 0)) {
      Producer<S>(cta).prefetch(work, min(p.k_stages.count(cta.rank_k), p.prefetch_stages));
    }
    start();
  };
  if (!is_early) start();
#pragma unroll 1
  while (true) {
    Work work = scheduler.next();
    if constexpr (Scheduler::kReadsRouting) {
      if (is_early) {
        prefetch_and_start(work);
        if (!scheduler.is_current()) {
          scheduler.restart();
          continue;
        }
      }
      if (p.routing.layout == RowLayout::kMasked) work.token += work.expert * p.routing.rows;
    }
    const int slot = queue.slot();
    queue.push(work);
    if (!Scheduler::kReadsRouting && is_early) prefetch_and_start(work);
    if (work.tokens < 0) break;
    if constexpr (Scheduler::kReadsRouting) {
      if (p.gathers) find_sources(cta, work, scheduler.expert_row(), slot);
    }
    fetch_vectors(cta, work, slot);
  }
  cuda::finish_async_copies();
}

template <class S>
__device__ __forceinline__ void produce_adaptively(const AdaptiveCta<S>& cta,
                                                   const CUtensorMap* x_maps) {
  Producer<S> producer(cta);
  WorkQueue queue = cta.work_queue();
  Work work = queue.pop();
  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();
  for (; work.tokens >= 0; work = queue.pop()) {
    const Width width = covering_width(S::kWidthMask, work.tokens);
    const int tokens = cuda::uniform(width.tokens);
    producer.load(work, x_maps[cuda::uniform(width.index)], tokens, tokens * S::kStageK);
  }
  producer.drain();
}

template <class S>
__device__ __forceinline__ void produce_and_gather(const AdaptiveCta<S>& cta) {
  Producer<S> producer(cta);
  WorkQueue queue = cta.work_queue();
  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();
  for (Work work; (work = queue.front()).tokens >= 0; queue.release()) {
    Gather<S> gather;
    producer.load_weights(work, [&](bool is_first, uint32_t stage, uint32_t full) {
      if constexpr (S::kNarrow) {
        if (is_first) {  // The weights are on their way by now.
          cuda::wait(cta.sources_known(queue.slot()), queue.parity());
          gather.begin(cta, 0, cta.sources(queue.slot()), work.tokens, producer.first_stage());
        }
        gather.load(cta, work.tokens, stage, full);
      }
    });
  }
  cuda::finish_async_copies();
}

template <class S>
__device__ __forceinline__ void gather_beside_producer(const AdaptiveCta<S>& cta, int warp) {
  cuda::Pipeline pipeline = cta.template pipeline<S>();
  WorkQueue queue = cta.work_queue();
  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();
  for (int tokens; (tokens = queue.front_tokens()) >= 0; queue.release()) {
    Gather<S> gather;
    cuda::wait(cta.sources_known(queue.slot()), queue.parity());
    gather.begin(cta, warp, cta.sources(queue.slot()), tokens, 0);
#pragma unroll 1
    for (int i = 0; i < k_stages<S>(cta); ++i, pipeline.advance()) {
      pipeline.wait_until_empty();
      gather.load(cta, tokens, cta.stage(pipeline.stage()), pipeline.full());
    }
  }
  cuda::finish_async_copies();
}

}  // namespace paddle_tune::gemm::mixed_input
