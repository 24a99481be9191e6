// The main loop for group scales, and the stages that add zero points after it.
#pragma once

#include "gemm/sm90/mixed_input/stage.cuh"

namespace paddle_tune::fp8int4 {

// Every group is promoted, times its scale. Narrow tiles leave the tensor cores idle enough to sum
// x for the zero points too, with weights of one.
template <class S>
__device__ __forceinline__ void multiply_in_groups(const Block& block, const Consumer<S>& me,
                                                   cuda::Pipeline& pipeline, int stages,
                                                   Totals<S>& totals) {
  constexpr int kSpan = 2 * kUnitDepth, kSpans = S::kDepth / kSpan * S::kBlocks;
  constexpr int kGroupsize = S::kGroupsize ? S::kGroupsize : kSpan;
  const DType dtype = block.p.output.scale_dtype;
  const int channel = me.channel(0);
  float sums[S::kSums] = {}, x_sums[S::kSums] = {};
  const uint64_t ones = cuda::describe_constant_tile(block.shared + block.p.shared.ones);
  Unit<S> units[2];
  const auto load_span = [&](const StageView<S>& stage, int span) {
    units[0].load(stage.lane_weights, span % S::kBlocks, span / S::kBlocks * kSpan);
    units[1].load(stage.lane_weights, span % S::kBlocks, span / S::kBlocks * kSpan + kUnitDepth);
  };
  const auto open_stage = [&] {
    pipeline.wait_until_full();
    load_span({block, me, pipeline.stage()}, 0);
  };
  if (S::kReadsAhead && stages > 0) open_stage();
#pragma unroll 1
  for (; stages > 0; --stages) {
    const int current = pipeline.stage();
    const StageView<S> stage(block, me, current);
    if constexpr (!S::kReadsAhead) open_stage();
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      const int b = span % S::kBlocks;
      uint32_t a[4][4];
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        units[step / 2].decode(block.p, step % 2, a[step]);
        cuda::pin(a[step]);
      }
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const int k = span / S::kBlocks * kSpan + step * cuda::kWgmmaDepth;
        const bool opens = k % kGroupsize == 0;
        if (opens) cuda::wgmma_fence();
        cuda::wgmma(sums, a[step], stage.x_at(k), !opens);
        if constexpr (S::kInlineZeros) cuda::wgmma(x_sums, ones, stage.x_at(k), !opens);
        if ((k + cuda::kWgmmaDepth) % kGroupsize != 0) continue;

        cuda::wgmma_commit();
        const int index = k / kGroupsize * S::kChannels + b * cuda::kWgmmaRows + channel;
        float2 scales = {1, 1}, zero_points;
        if constexpr (S::kGroupsize > 0)
          scales = cuda::load_shared_pair(stage.scales(), index, dtype);
        if constexpr (S::kInlineZeros) {
          zero_points = in_decoded_units(
              cuda::load_shared_pair(stage.scales() + block.p.shared.scale_bytes, index, dtype));
        }
        const bool closes_stage = step == 3 && span + 1 == kSpans;
        if (closes_stage) {
          pipeline.advance(S::kGroupsK);
          if (S::kReadsAhead && stages > 1) open_stage();
        } else if (step == 3) {
          load_span(stage, span + 1);
        }
        cuda::wgmma_wait<0>();
        cuda::pin(sums);
        if (closes_stage) pipeline.release(current);
        add_scaled(totals[b], sums, scales);
        if constexpr (S::kInlineZeros) {
          cuda::pin(x_sums);
          add_scaled(totals[b], x_sums, zero_points);
        }
        cuda::pin(totals[b]);
      }
    }
  }
}

// A lane's zero points as the A operand of one step, in the format of group_sums.h. Lane 4*g + t
// has the step's group t and, if there are eight, t + 4.
template <DType kDtype, int kChannels>
__device__ __forceinline__ void load_zero_points(uint32_t (&a)[4], uint32_t zero_points, int step,
                                                 int channel) {
  const int index = (groups_per_step(kDtype) * step + cuda::lane_index() % 4) * kChannels + channel;
  if constexpr (kDtype == DType::kFloat32) {
    const float2 pair = cuda::load_shared_pair(zero_points, index, kDtype);
    a[0] = a[2] = cuda::split_in_two(pair.x, DType::kBFloat16);
    a[1] = a[3] = cuda::split_in_two(pair.y, DType::kBFloat16);
  } else {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t pair = cuda::load_shared(zero_points + 2 * (index + half * 4 * kChannels));
      a[2 * half] = __byte_perm(pair, 0, 0x1010);
      a[2 * half + 1] = __byte_perm(pair, 0, 0x3232);
    }
  }
  cuda::pin(a);
}

// Adds zero points times group sums.
template <class S, DType kDtype>
__device__ __forceinline__ void add_zero_points(const Block& block, const Consumer<S>& me,
                                                cuda::Pipeline& pipeline, int stages,
                                                Totals<S>& totals) {
#pragma unroll 1
  for (int i = 0; i < stages; ++i, pipeline.advance(S::kGroupsK)) {
    const StageView<S> stage(block, me, pipeline.stage());
    pipeline.wait_until_full();
#pragma unroll
    for (int b = 0; b < S::kBlocks; ++b) {
      uint32_t a[4][4];
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        load_zero_points<kDtype, S::kChannels>(a[step], stage.base + S::kXBytes, step,
                                               me.channel(b));
      }
      float sums[S::kSums] = {};
      cuda::pin(sums);
      cuda::wgmma_fence();
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const uint64_t group_sums = stage.x_at(step * cuda::kWgmmaDepth);
        if constexpr (kDtype == DType::kFloat16) {
          cuda::wgmma_float16(sums, a[step], group_sums);
        } else {
          cuda::wgmma_bfloat16(sums, a[step], group_sums);
        }
      }
      cuda::wgmma_commit();
      cuda::wgmma_wait<0>();
      cuda::pin(sums);
      add_scaled(totals[b], sums, in_decoded_units({1, 1}));
    }
    pipeline.release(pipeline.stage());
  }
}

}  // namespace paddle_tune::fp8int4
