// The Hopper mixed-input kernel. The operands are swapped: weights are wgmma's A, decoded in
// registers, and tokens are its columns, so a tile can be as narrow as 8 tokens.
//
//                    tokens                 a stage: x [tokens, K], weights [channels, K]
//              +----------------+
//   channels   | warpgroup 0    |           producer warp  --TMA-->  ring of stages  -->  consumers
//              +----------------+                          <------ empty barriers -------
//              | warpgroup 1 .. |
//              +----------------+           x warpgroups_k sets of them, taking stages in turn
//
// A cluster is cluster_n x cluster_m neighbouring tiles, which multicast x and weights, times
// split_k parts of K, which meet in shared memory. CTAs that split K take one tile; the others
// walk the raster. Every warp runs the dense scheduler for itself. Barriers: the pipeline's,
// `started` (the previous kernel has ended, so stop prefetching), the split-K store's, and named
// ones for all consumers and for each warpgroup.
#pragma once

#include "gemm/scheduler/dense.cuh"
#include "gemm/sm90/mainloop/mixed_input.cuh"
#include "gemm/sm90/mixed_input/epilogue.cuh"
#include "gemm/sm90/mixed_input/instance.cuh"
#include "gemm/sm90/mixed_input/producer.cuh"

namespace paddle_tune::gemm::mixed_input {

template <class S>
__device__ __forceinline__ void produce(const Cta& cta) {
  const Params& p = cta.p;
  Producer<S> producer(cta);
  DenseScheduler<S> scheduler(p, cta.place());
  const auto find_work = [&] {
    const Work found = scheduler.current();
    return Work{cuda::uniform(found.token), cuda::uniform(found.channel), 0};
  };
  Work work = find_work();
  // The first row of tiles fetches for all.
  if (work.token < S::kTokens * p.cluster.m) producer.prefetch(work, p.k_stages.count(cta.rank_k));
  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();
  while (true) {
    producer.load(work, p.x, S::kTokens, p.x_bytes);
    scheduler.advance();
    if (!S::kPersists || scheduler.is_done()) break;
    work = find_work();
  }
  producer.drain();
}

template <class S>
__device__ __forceinline__ void consume(const Cta& cta, int warp) {
  const Consumer<S> me(warp);
  cuda::Pipeline pipeline = cta.pipeline<S>();
  pipeline.advance(me.warpgroup_k);
  Epilogue<S> epilogue(cta, me);
  cta.barriers().start();
#pragma unroll 1
  for (DenseScheduler<S> scheduler(cta.p, cta.place()); !scheduler.is_done(); scheduler.advance()) {
    const Work work = scheduler.current();
    Totals<S> totals;
    epilogue.fetch_vectors(work);
    multiply_tile<S>(cta, me, pipeline, me.warpgroup_k, totals);
    add_zero_points<S>(cta, me, pipeline, totals);
    epilogue.store(totals, work);
    if constexpr (!S::kPersists) break;
  }
  epilogue.finish();
}

template <class S>
__global__ void __launch_bounds__(S::kThreads, S::kResident)
    mixed_input_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(cuda::kTileAlignment) char shared[];
  const Cta cta(p, cuda::shared_address(shared));
  const int warp = cuda::warp_index();
  set_up<S>(cta, warp);
  cuda::synchronize_after_init(p.cluster.size());

  if (warp >= S::kConsumerWarps) {
    if constexpr (S::kMovesRegisters) cuda::shrink_registers<S::kProducerRegisters>();
    if (warp == S::kConsumerWarps) produce<S>(cta);
    cuda::wait_for_previous_kernel();
    cuda::let_next_kernel_start();
    if (cta.meets_before_split_k()) cuda::relaxed_cluster_barrier();
  } else {
    if constexpr (S::kMovesRegisters) cuda::grow_registers<S::kConsumerRegisters>();
    consume<S>(cta, warp);
  }
}

struct FixedKernels {
  static constexpr bool kAdaptive = false;

  template <class S>
  static const void* of() {
    return reinterpret_cast<void*>(mixed_input_kernel<S>);
  }
};

}  // namespace paddle_tune::gemm::mixed_input
