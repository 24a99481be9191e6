// The Hopper fp8 x int4 kernel. The operands are swapped: weights are wgmma's A, decoded in
// registers, and tokens are its columns, so a tile can be as narrow as 8 tokens.
//
//                    tokens                 a stage: x [tokens, depth], weights [channels, depth]
//              +----------------+
//   channels   | warpgroup 0    |           producer warp  --TMA-->  ring of stages  -->  consumers
//              +----------------+                          <------ empty barriers -------
//              | warpgroup 1 .. |
//              +----------------+           x groups_k sets of warpgroups, taking stages in turn
//
// A cluster is cluster_n x cluster_m neighbouring tiles, which multicast x and weights, times
// split_k parts of K, which meet in shared memory. Blocks that split K take one tile; the others
// walk the raster. Barriers: the pipeline's, `started` (the previous kernel has ended, so stop
// prefetching), the split sum's, and named ones for all consumers and for each warpgroup.
#pragma once

#include <utility>

#include "gemm/formats/int4.cuh"
#include "gemm/sm90/mainloop/mixed_input.cuh"
#include "gemm/sm90/mixed_input/epilogue.cuh"
#include "gemm/sm90/mixed_input/producer.cuh"

namespace paddle_tune::fp8int4 {

template <class S>
__device__ __forceinline__ void consume(const Block& block, int warp) {
  const WgmmaParams& p = block.p;
  const Consumer<S> me(warp);
  cuda::Pipeline pipeline = block.pipeline();
  pipeline.advance(me.group_k);
  Epilogue<S> epilogue(block, me);
  block.barriers().start();
#pragma unroll 1
  for (int position = cuda::cluster_index(); position < p.raster.count(); position += p.clusters) {
    const TileOrigin origin = block.origin<S>(position);
    Totals<S> totals;
    epilogue.fetch_vectors(origin);
    multiply_tile<S>(block, me, pipeline, totals);
    epilogue.store(totals, origin);
    if constexpr (!S::kPersists) break;
  }
  epilogue.finish();
}

template <class S>
__global__ void __launch_bounds__(S::kThreads, S::kResident)
    wgmma_kernel(const __grid_constant__ WgmmaParams p) {
  extern __shared__ __align__(cuda::kTileAlignment) char shared[];
  const Block block(p, cuda::shared_address(shared));
  const int warp = cuda::warp_index();
  cuda::in_one_lane([&] {
    if (warp == S::kConsumerWarps) {
      cuda::prefetch_map(p.weight);
      cuda::prefetch_map(p.x);
      if constexpr (S::kGroupsize > 0) cuda::prefetch_map(p.scale);
      if constexpr (S::kInlineZeros) cuda::prefetch_map(p.zero_points);
      block.barriers().init_others();
    } else if (warp < S::kConsumerWarps) {
      block.pipeline().init(warp, S::kConsumerWarps, 1, S::kConsumerWarps / S::kGroupsK);
    }
  });
  if (S::kInlineZeros && warp == S::kConsumerWarps - 1) {
    const float ones = __uint_as_float(kFourOnes);
    for (int at = 16 * cuda::lane_index(); at < kOnesBytes; at += 16 * cuda::kWarpSize) {
      cuda::store_shared(block.shared + p.shared.ones + at, float4{ones, ones, ones, ones});
    }
    cuda::expose_stores_to_tma();
  }
  cuda::synchronize_after_init(p.cluster.blocks());

  if (warp >= S::kConsumerWarps) {
    if constexpr (S::kMovesRegisters) cuda::shrink_registers<S::kProducerRegisters>();
    if (warp == S::kConsumerWarps) produce<S>(block);
    cuda::wait_for_previous_kernel();
    cuda::let_next_kernel_start();
    if (block.meets_before_split_sum()) cuda::relaxed_cluster_barrier();
  } else {
    if constexpr (S::kMovesRegisters) cuda::grow_registers<S::kConsumerRegisters>();
    consume<S>(block, warp);
  }
}

template <int kGroupsize, int kIndex>
const void* wgmma_instance(bool zero_points) {
  constexpr WgmmaTile kTile = kWgmmaTiles[kIndex];
  if constexpr (kTile.serves(kGroupsize, false)) {
    if constexpr (kGroupsize > 0 && kTile.is_narrow() && kTile.serves(kGroupsize, true)) {
      if (zero_points)
        return reinterpret_cast<void*>(wgmma_kernel<Shape<kIndex, kGroupsize, true, PackedInt4>>);
    }
    return reinterpret_cast<void*>(wgmma_kernel<Shape<kIndex, kGroupsize, false, PackedInt4>>);
  }
  return nullptr;
}

template <int kGroupsize, int... kIndices>
const void* wgmma_instance(int tile, bool zero_points, std::integer_sequence<int, kIndices...>) {
  constexpr const void* (*kInstances[])(bool) = {wgmma_instance<kGroupsize, kIndices>...};
  return kInstances[tile](zero_points);
}

template <int kGroupsize>
const void* wgmma_kernel_for(int tile, bool zero_points) {
  return wgmma_instance<kGroupsize>(tile, zero_points,
                                    std::make_integer_sequence<int, kWgmmaTileCount>{});
}

}  // namespace paddle_tune::fp8int4
