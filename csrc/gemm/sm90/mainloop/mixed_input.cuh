// Picks a tile's main loop. Each decodes weights in registers, multiplies, and promotes to float32.
//
// fp8 wgmma keeps about 14 bits of a sum and truncates the rest, so long sums must leave it.
#pragma once

#include "gemm/sm90/mainloop/channel_scales.cuh"
#include "gemm/sm90/mainloop/group_scales.cuh"

namespace paddle_tune::fp8int4 {

template <class S>
__device__ __forceinline__ void multiply_tile(const Block& block, const Consumer<S>& me,
                                              cuda::Pipeline& pipeline, Totals<S>& totals) {
  const auto my_turns = [&](int stages) { return ceil_div(stages - me.group_k, S::kGroupsK); };
  const int depth =
      S::kCanSplit ? block.p.depth_stages.count(block.rank_k) : block.p.depth_stages.each;
  clear<S>(totals);
  if constexpr (!S::Weights::kNeedsPromotion) {
#pragma unroll
    for (auto& block_totals : totals) cuda::pin(block_totals);
    if (my_turns(depth) > 0) multiply_stages<S>(block, me, pipeline, my_turns(depth), true, totals);
  } else if constexpr (S::kGroupsize == 0 && S::kOverlapsDecode) {
    if constexpr (S::kTwoSetsFit) {
      multiply_in_swings<S>(block, me, pipeline, my_turns(depth), totals);
    } else {
      multiply_keeping_tops<S>(block, me, pipeline, my_turns(depth), totals);
    }
  } else {
    multiply_in_groups<S>(block, me, pipeline, my_turns(depth), totals);
    if constexpr (S::kZeroStages) {
      const int turns = my_turns(depth + block.p.zero_stages.count(block.rank_k)) - my_turns(depth);
      const auto turns_if = [&](DType dtype) {
        return block.p.output.scale_dtype == dtype ? turns : 0;
      };
      add_zero_points<S, DType::kFloat16>(block, me, pipeline, turns_if(DType::kFloat16), totals);
      add_zero_points<S, DType::kBFloat16>(block, me, pipeline, turns_if(DType::kBFloat16), totals);
      add_zero_points<S, DType::kFloat32>(block, me, pipeline, turns_if(DType::kFloat32), totals);
    }
  }
}

}  // namespace paddle_tune::fp8int4
