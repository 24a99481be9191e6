// The Hopper block-scaled fp8 kernel, for every row layout.
//
//   find_work warp: reads the routing --> a queue of tiles, which every other warp reads
//   load_operands warp: x [tokens, 128] and weights [channels, 128], by TMA  --+
//   load_scales warp: weight scales and token scales, by cp.async           --+--> ring of stages
//   consumer warpgroups: multiply a stage, then add it, scaled, to float32 totals
//
// Gathered rows of x come by cp.async, from both loading warps and a third: see gather.cuh.
//
// A cluster is either neighbouring unswapped tiles, which multicast x and weights, or the parts of
// K of one swapped tile, which meet in shared memory. Barriers: the ring's, the queue's, `started`
// (the previous kernel has ended, so stop prefetching), the split-K store's, and a named one
// for each warpgroup's store.
#pragma once

#include "gemm/sm90/block_scaled/producers.cuh"
#include "gemm/sm90/mainloop/block_scaled.cuh"
#include "gemm/sm90/mainloop/block_scaled_swapped.cuh"

namespace paddle_tune::gemm::block_scaled {

template <class B>
__device__ __forceinline__ void consume(const B& cta, int warp) {
  cuda::Pipeline pipeline = cta.pipeline();
  WorkQueue queue = cta.work_queue();
  cta.barriers().start();
  if constexpr (B::kSwapped) {
    for (int tokens; (tokens = queue.front().tokens) >= 0;) {
      consume_swapped<kFewestTokens>(cta, pipeline, queue, warp, tokens);
    }
  } else {
    UnswappedConsumer<B>(cta, pipeline, queue, warp).run();
  }
}

template <class B>
__global__ void __launch_bounds__(B::kThreads, B::kResident)
    block_scaled_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(cuda::kTileAlignment) char shared[];
  constexpr bool kTwoWarpgroups = B::kConsumerWarps == 2 * cuda::kWarpgroupWarps;
  const B cta(p, cuda::shared_address(shared));
  const int warp = cuda::warp_index();
  constexpr int kWarps = B::kThreads / cuda::kWarpSize;
  cuda::in_one_lane([&] {
    if (warp == kWarps - 1) {
      cuda::prefetch_map(p.weight);
      if constexpr (B::kHasHalves) cuda::prefetch_map(p.half_weight);
      for (int i = 0; i <= (B::kSwapped ? token_level(B::kTokens) : 0); ++i) {
        if constexpr (!B::kGathers) cuda::prefetch_map(p.x[i]);
      }
      if constexpr (!B::kSwapped) cuda::prefetch_map(p.out);
      cta.barriers().init_others();
    } else {
      cta.pipeline().init(kWarps - 2 - warp, kWarps - 1, kStageArrivals<B>, B::kConsumerWarps);
      cta.work_queue().init(warp, B::kConsumerWarps + (B::kGathers ? 3 : 2));
    }
  });
  cuda::synchronize_after_init(p.cluster.size());

  if (warp >= B::kConsumerWarps) {
    if constexpr (B::kMovesRegisters) cuda::shrink_registers<56>();
    if (warp == B::kConsumerWarps + 1) {
      load_scales(cta);
    } else if (warp <= B::kConsumerWarps + 2) {
      const bool loads_operands = warp == B::kConsumerWarps;
      find_work(cta, loads_operands);
      if (loads_operands) load_operands(cta);
    } else if constexpr (B::kGathers) {
      gather_rows(cta);
    }
  } else {
    if constexpr (B::kMovesRegisters) cuda::grow_registers<kTwoWarpgroups ? 224 : 152>();
    consume(cta, warp);
  }
}

}  // namespace paddle_tune::gemm::block_scaled
