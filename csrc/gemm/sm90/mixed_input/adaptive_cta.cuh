// Where the barriers and each queued tile's data lie, in the kernel with adaptive tiles.
#pragma once

#include "gemm/scheduler/sort.cuh"
#include "gemm/sm90/mixed_input/epilogue.cuh"
#include "gemm/sm90/work_queue.cuh"

namespace paddle_tune::gemm::mixed_input {

template <class S>
struct AdaptiveCta : Cta {
  using Cta::Cta;

  __device__ WorkQueue work_queue() const {
    return WorkQueue(barriers().ring + cuda::kAllBarrierBytes);
  }
  __device__ uint32_t reusable() const { return barriers().ring + kBarrierAndQueueBytes; }
  __device__ uint32_t vectors_landed(int slot) const {
    return reusable() + (1 + slot) * cuda::kBarrierBytes;
  }
  __device__ Vectors<S> vectors(int slot) const {
    const uint32_t first = shared + p.shared.vectors + slot * S::kSlotVectorBytes;
    return {p.output, first, first + 4 * kChannelTerms * S::kChannels};
  }
  __device__ uint32_t sources_known(int slot) const { return vectors_landed(kQueuedWork + slot); }
  __device__ uint32_t sources(int slot) const {
    return shared + p.fused.shared.sources + slot * 4 * S::kTokens;
  }

  __device__ bool sorts() const { return S::kSorts && p.sorts; }
  __device__ Sort sort() const {
    return {p.fused.choices, p.routing, shared + p.fused.shared.ends};
  }
  // By the consumers and the scheduler.
  __device__ void meet_after_counting() const {
    cuda::named_barrier(kConsumerBarrier, (S::kConsumerWarps + 1) * cuda::kWarpSize);
  }
};

}  // namespace paddle_tune::gemm::mixed_input
