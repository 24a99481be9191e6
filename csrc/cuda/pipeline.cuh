// A ring of shared-memory stages between one producer warp and the consumer warps.
//
// Each stage has two mbarriers. `full` completes when its loads have landed. `empty` completes when
// every consumer warp is done with it, in every CTA that shares multicast loads with this one.
#pragma once

#include "cuda/cluster.cuh"

namespace paddle_tune::cuda {

class Pipeline {
 public:
  // `barriers` has room for two a stage. `sharers` is a power of two. `lanes` of each consumer warp
  // arrive in its own CTA. One is enough, but where threads fill a stage, and not only TMA,
  // racecheck can follow the order only if all do.
  __device__ Pipeline(uint32_t barriers, int stages, int sharers, int lanes = 1)
      : lanes_(lanes),
        barriers_(barriers),
        stages_(stages),
        sharers_(sharers),
        lane_(lane_index()),
        sharer_empty_(address_in_cta(empty(0), cluster_rank() ^ lane_)) {}

  // By one lane of each warp, before the CTA or cluster synchronises. A warp's lanes would set
  // up their barriers one after another, at about 60 clocks each.
  __device__ void init(int warp, int warps, int producer_arrivals, int consumer_warps) const {
#pragma unroll 1
    for (int stage = warp; stage < stages_; stage += warps) {
      init_barrier(full(stage), producer_arrivals);
      init_barrier(empty(stage), consumer_warps * (lanes_ + sharers_ - 1));
    }
  }

  __device__ int stage() const { return stage_; }
  __device__ uint32_t full() const { return full(stage_); }

  // `steps` divides the number of stages, so that a consumer which takes every nth stage sees each
  // phase of its barriers.
  __device__ void advance(int steps = 1) {
    stage_ += steps;
    const bool wraps = stage_ >= stages_;
    if (wraps) stage_ = steps == 1 ? 0 : stage_ - stages_;
    parity_ ^= wraps;
  }

  // Where this consumer will be after advance(steps), or else where it is.
  __device__ Pipeline next_if(bool condition, int steps) const {
    Pipeline next = *this;
    next.stage_ += condition ? steps : 0;
    const bool wraps = next.stage_ >= stages_;
    if (wraps) next.stage_ -= stages_;
    next.parity_ ^= wraps;
    return next;
  }

  __device__ void wait_until_empty() const { wait(empty(stage_), parity_ ^ 1); }
  __device__ void wait_until_full() const { wait(full(stage_), parity_); }

  // By every lane of a consumer warp. Lanes from 1 on tell this CTA's sharers, one each.
  __device__ void release(int stage) const {
    release(stage, lane_, sharer_empty_ + stage * 2 * kBarrierBytes);
  }

  // The same in a few more instructions, for a loop with no register to spare.
  __device__ void release_from_scratch(int stage) const {
    const int lane = lane_index();
    release(stage, lane, address_in_cta(empty(stage), cluster_rank() ^ lane));
  }

  // By the producer: a CTA must outlive the other CTAs' arrivals on its barriers.
  __device__ void drain() {
    if (sharers_ == 1) return;
    for (int i = 0; i < stages_; ++i, advance()) wait_until_empty();
  }

 private:
  __device__ uint32_t full(int stage) const { return barriers_ + stage * 2 * kBarrierBytes; }
  __device__ uint32_t empty(int stage) const { return full(stage) + kBarrierBytes; }

  __device__ void release(int stage, int lane, uint32_t sharer_empty) const {
    __syncwarp();
    arrive_if(lane < lanes_, empty(stage));
    arrive_in_cluster_if(lane > 0 && lane < sharers_, sharer_empty);
  }

  int lanes_;  // That arrive in this CTA.
  uint32_t barriers_;
  int stages_, sharers_, lane_;
  uint32_t sharer_empty_;
  int stage_ = 0;
  uint32_t parity_ = 0;
};

// The mbarriers that every kernel with a pipeline has: the ring's, `started` (the previous kernel
// has ended, so stop prefetching), and a split sum's.
struct Barriers {
  uint32_t ring;

  __device__ uint32_t started() const { return ring + kPipelineBarrierBytes; }
  __device__ uint32_t split() const { return started() + kBarrierBytes; }

  // By one thread. The ring's are left to Pipeline::init.
  __device__ void init_others() const {
    init_barrier(started(), 1);
    init_barrier(split(), 1);
  }

  // By every consumer thread, before it touches global memory.
  __device__ void start() const {
    wait_for_previous_kernel();
    if (threadIdx.x == 0) arrive(started());
    let_next_kernel_start();
  }

  // By one whole warp: whether the previous kernel has ended, or does within the time that the
  // consumers take to say so.
  __device__ bool has_started() const {
    constexpr int kPatienceClocks = 300;
    const uint32_t since = clock();
    while (!__any_sync(kAllLanes, has_completed(started(), 0))) {
      if (__any_sync(kAllLanes, static_cast<uint32_t>(clock()) - since > kPatienceClocks))
        return false;
    }
    return true;
  }
};

// Makes freshly initialised barriers visible to all threads that will use them.
__device__ __forceinline__ void synchronize_after_init(int cluster_size) {
  publish_barriers();
  __syncthreads();
  if (cluster_size > 1) relaxed_cluster_barrier();
}

// Keeps device memory busy while the previous kernel finishes: calls prefetch(0), prefetch(1), ...
// at the planned pace, until `started` completes. Issued all at once, the prefetches would hold
// up the real loads whenever there is no previous kernel to wait for. By one whole warp.
template <class Fetch>
__device__ __forceinline__ void prefetch_until(uint32_t started, int count, Prefetch plan,
                                               Fetch prefetch) {
  if (!plan.enabled) return;
  uint32_t due = static_cast<uint32_t>(clock());
  for (int i = 0; i < count && !__any_sync(kAllLanes, has_completed(started, 0));) {
    if (__any_sync(kAllLanes, static_cast<int>(static_cast<uint32_t>(clock()) - due) >= 0)) {
      in_one_lane([&] { prefetch(i); });
      ++i;
      due += plan.period;
    }
  }
}

}  // namespace paddle_tune::cuda
