// The Hopper kernel's main loops: decode weights in registers, multiply, promote to float32.
//
// fp8 wgmma keeps about 14 bits of a sum and truncates the rest, so long sums must leave it.
#pragma once

#include "fp8int4/gpu/wgmma_block.cuh"

namespace paddle_tune::fp8int4 {

template <class S>
using Totals = float[S::kBlocks][S::kSums];

template <class S>
__device__ __forceinline__ void clear(Totals<S>& totals) {
#pragma unroll
  for (auto& block : totals) {
#pragma unroll
    for (float& total : block) total = 0;
  }
}

// One stage as a consumer warp reads it.
template <class S>
struct StageView {
  uint32_t base, lane_weights;
  uint64_t x;

  __device__ StageView(const Block& block, const Consumer<S>& me, int stage)
      : base(block.stage(stage)),
        lane_weights(base + S::kXBytes + me.weights_offset),
        x(cuda::describe_tile(base)) {}

  __device__ uint64_t x_at(int k) const {
    const int within = k % cuda::kSwizzleBytes;
    return cuda::advance_tile(x, (k - within) * S::kTokens + within);
  }
  __device__ uint32_t scales() const { return base + S::kXBytes + S::kWeightBytes; }
};

// Promotion for tiles with no room for a second set of sums. The top 16 bits of each sum move to
// half a register, and the small, exact remainder stays for wgmma to go on with.
template <int kCount>
struct TopHalves {
  uint32_t pairs[kCount / 2] = {};

  __device__ void restore(float (&sums)[kCount], int pair) const {
    // The second value keeps the first one's bits as its tail; they are taken off and put back
    // alike, which saves masking them.
    sums[2 * pair] += __uint_as_float(pairs[pair] << 16);
    sums[2 * pair + 1] += __uint_as_float(pairs[pair]);
  }

  __device__ void promote(float (&sums)[kCount]) {
#pragma unroll
    for (int pair = 0; pair < kCount / 2; ++pair) {
      restore(sums, pair);
      pairs[pair] =
          __byte_perm(__float_as_uint(sums[2 * pair]), __float_as_uint(sums[2 * pair + 1]), 0x7632);
      sums[2 * pair] -= __uint_as_float(pairs[pair] << 16);
      sums[2 * pair + 1] -= __uint_as_float(pairs[pair]);
    }
  }

  __device__ void finish(float (&sums)[kCount]) const {
#pragma unroll
    for (int pair = 0; pair < kCount / 2; ++pair) restore(sums, pair);
  }
};

// Multiplies a run of stages, at least one, into `sums`. Given the registers, each unit is decoded
// while the one before is multiplied.
template <class S, int kSign = 1>
__device__ __forceinline__ void multiply_stages(const Block& block, const Consumer<S>& me,
                                                cuda::Pipeline& pipeline, int stages,
                                                bool accumulate, Totals<S>& sums) {
  constexpr int kUnits = S::kDepth / kUnitDepth * S::kBlocks;
  constexpr int kInFlight = S::kOverlapsDecode ? 2 : 1;
  uint32_t a[kInFlight][2][4];
  int previous = 0;
  const auto release = [&](int stage, bool condition) {
    if constexpr (S::kFillsRegisters) return pipeline.release_from_scratch(stage, condition);
    pipeline.release(stage, condition);
  };
#pragma unroll 1
  for (int i = 0; i < stages; ++i, pipeline.advance(S::kGroupsK)) {
    const StageView<S> stage(block, me, pipeline.stage());
    Unit<S> weights;
    pipeline.wait_until_full();
    weights.load(stage.lane_weights, 0, 0);
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      const int b = unit % S::kBlocks, k = unit / S::kBlocks * kUnitDepth, next = unit + 1;
      auto& steps = a[unit % kInFlight];
      cuda::wgmma_wait<kInFlight - 1>();
      weights.decode(block.p, 0, steps[0]);
      weights.decode(block.p, 1, steps[1]);
      cuda::pin(steps[0]);
      cuda::pin(steps[1]);
      if (next < kUnits) {
        weights.load(stage.lane_weights, next % S::kBlocks, next / S::kBlocks * kUnitDepth);
      }
      cuda::wgmma_fence();
      S::Weights::template multiply<kSign>(sums[b], steps[0], stage.x_at(k),
                                           k > 0 || accumulate || i > 0);
      S::Weights::template multiply<kSign>(sums[b], steps[1], stage.x_at(k + cuda::kWgmmaDepth),
                                           true);
      cuda::wgmma_commit();
      if (unit == 1) release(previous, i > 0);
    }
    previous = pipeline.stage();
  }
  cuda::wgmma_wait<0>();
#pragma unroll
  for (auto& block_sums : sums) cuda::pin(block_sums);
  release(previous, true);
}

// What hurts is a large sum, as when all products have one sign. So runs of stages add and subtract
// in turn, and such a sum swings about zero and grows half as far. If s1, s2, ... sn are the sums
// after each run, the products total 2 * s1 - 2 * s2 + ... +- sn. After a few swings the sums start
// from zero again, or their random part would grow.
template <class S>
__device__ __forceinline__ void multiply_in_swings(const Block& block, const Consumer<S>& me,
                                                   cuda::Pipeline& pipeline, int stages,
                                                   Totals<S>& totals) {
  constexpr int kSwings = 3;
  const int half = block.p.stages_per_promotion;
  Totals<S> sums;
  clear<S>(sums);
  const auto promote = [&](float factor) {
#pragma unroll
    for (int b = 0; b < S::kBlocks; ++b) {
      add_scaled(totals[b], sums[b], {factor, factor});
      cuda::pin(totals[b]);
    }
  };
  // Warpgroups promote at different times, so that the others keep the tensor cores busy.
  int swing = -(me.group_n % 2);
#pragma unroll 1
  while (stages > 0) {
    const int up = swing > 0 ? 2 * half : half;
    multiply_stages<S, 1>(block, me, pipeline, cuda::uniform_min(stages, up), swing > 0, sums);
    stages -= up;
    promote(stages > 0 ? 2 : 1);
    if (stages <= 0) break;
    multiply_stages<S, -1>(block, me, pipeline, cuda::uniform_min(stages, 2 * half), true, sums);
    stages -= 2 * half;
    if (++swing == kSwings) swing = 0;
    promote(swing > 0 && stages > 0 ? -2 : -1);
  }
}

template <class S>
__device__ __forceinline__ void multiply_keeping_tops(const Block& block, const Consumer<S>& me,
                                                      cuda::Pipeline& pipeline, int stages,
                                                      Totals<S>& totals) {
  const int period = block.p.stages_per_promotion;
  TopHalves<S::kSums> tops[S::kBlocks];
  for (int run = cuda::uniform_min(stages, period - me.group_n * period / S::kGroupsN); run > 0;
       run = cuda::uniform_min(stages, period)) {
#pragma unroll
    for (auto& block_totals : totals) cuda::pin(block_totals);
    multiply_stages<S>(block, me, pipeline, run, true, totals);
    stages -= run;
    if (stages == 0) break;
#pragma unroll
    for (int b = 0; b < S::kBlocks; ++b) tops[b].promote(totals[b]);
  }
#pragma unroll
  for (int b = 0; b < S::kBlocks; ++b) tops[b].finish(totals[b]);
}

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
