// The Hopper block-scaled fp8 kernel, for dense, contiguous and masked layouts.
//
//   producer warp: reads the routing, finds the next tile, and fills the ring of stages
//        |   stage: x [tokens, 128], weights [channels, 128]
//        v   its note: the work that it opens, weight scales, token scales
//   consumer warpgroups: multiply a stage, then add it, scaled, to float32 totals
//
// Consumers learn their tiles from the notes alone; a last, empty stage tells them to stop. A
// cluster is either neighbouring upright tiles, which multicast x and weights, or the parts of K of
// one swapped tile, which meet in shared memory. Barriers: the pipeline's, `started` (the previous
// kernel has ended, so stop prefetching), the split sum's, and a named one for each way out.
#include <utility>

#include "fp8_block/gpu/producer.cuh"
#include "fp8_block/gpu/swapped.cuh"
#include "fp8_block/gpu/upright.cuh"

namespace paddle_tune::fp8_block {
namespace {

template <class B>
__device__ __forceinline__ void consume(const B& block, int warp) {
  cuda::Pipeline pipeline = block.pipeline();
  cuda::wait_for_previous_kernel();
  if (threadIdx.x == 0) cuda::arrive(block.started_barrier());
  cuda::let_next_kernel_start();
  while (true) {
    pipeline.wait_until_full();
    const Work work = block.read_work(pipeline.stage());
    if (work.tokens < 0) break;
    if constexpr (B::kSwapped) {
      consume_swapped<kFewestTokens>(block, pipeline, warp, work);
    } else {
      consume_upright(block, pipeline, warp, work);
    }
  }
  if constexpr (!B::kSwapped) boxes_of(block, warp).finish();
}

template <class B>
__global__ void __launch_bounds__(B::kThreads, B::kResident)
    block_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(cuda::kTileAlignment) char shared[];
  constexpr bool kTwoWarpgroups = B::kConsumerWarps == 2 * cuda::kWarpgroupWarps;
  const B block(p, cuda::shared_address(shared));
  const int warp = cuda::warp_index();
  if (warp == B::kConsumerWarps && cuda::elect_one_lane()) {
    cuda::prefetch_map(p.weight);
    for (int i = 0; i <= (B::kSwapped ? token_level(B::kTokens) : 0); ++i)
      cuda::prefetch_map(p.x[i]);
  } else if (warp == 0) {
    block.pipeline().init(kProducerArrivals, B::kConsumerWarps);
  } else if (threadIdx.x == cuda::kWarpSize) {
    cuda::init_barrier(block.started_barrier(), 1);
    cuda::init_barrier(block.split_barrier(), 1);
    if constexpr (!B::kSwapped) cuda::prefetch_map(p.out);
  }
  cuda::synchronize_after_init(p.cluster.blocks());

  if (warp >= B::kConsumerWarps) {
    if constexpr (B::kMovesRegisters) cuda::shrink_registers<56>();
    if (warp == B::kConsumerWarps) produce(block);
  } else {
    if constexpr (B::kMovesRegisters) cuda::grow_registers<kTwoWarpgroups ? 224 : 152>();
    consume(block, warp);
  }
}

template <int... kIndices>
const void* instance(int tile, std::integer_sequence<int, kIndices...>) {
  const void* const instances[] = {reinterpret_cast<void*>(block_kernel<Block<kIndices>>)...};
  return instances[tile];
}

}  // namespace

const void* kernel_for(int tile) {
  return instance(tile, std::make_integer_sequence<int, kTileCount>{});
}

}  // namespace paddle_tune::fp8_block
