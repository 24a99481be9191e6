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

  __device__ void load_unit(uint32_t (&words)[4], int block, int k) const {
    cuda::load_matrices(words, lane_weights + block * cuda::kWarpgroupWarps * S::kStripBytes +
                                   k / kUnitDepth * kUnitBytes);
  }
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

#ifndef V_STEPS
#define V_STEPS 2
#endif
#ifndef V_AHEAD
#define V_AHEAD 0
#endif
// Multiplies `stages` stages into `sums`, decoding each step while those before are multiplied.
template <class S>
__device__ __forceinline__ void multiply_stages(const Block& block, const Consumer<S>& me,
                                                cuda::Pipeline& pipeline, int stages,
                                                bool accumulate, Totals<S>& sums) {
  constexpr int kUnits = S::kDepth / kUnitDepth * S::kBlocks;
  uint32_t a[4][4];
  uint32_t words[2][4];
  int previous = 0;
  __builtin_assume(stages > 0);
  if (V_AHEAD) {
    pipeline.wait_until_full();
    StageView<S>(block, me, pipeline.stage()).load_unit(words[0], 0, 0);
  }
#pragma unroll 1
  for (int i = 0; i < stages; ++i) {
    const int current = pipeline.stage();
    const StageView<S> stage(block, me, current);
    if (!V_AHEAD) {
      pipeline.wait_until_full();
      stage.load_unit(words[0], 0, 0);
    }
    const cuda::Pipeline held = pipeline;
    pipeline.advance(S::kGroupsK);
    if (V_AHEAD == 3) (i + 1 < stages ? pipeline : held).wait_until_full();
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      const int b = unit % S::kBlocks, k = unit / S::kBlocks * kUnitDepth, next = unit + 1;
      if (next < kUnits) {
        stage.load_unit(words[next % 2], next % S::kBlocks, next / S::kBlocks * kUnitDepth);
      } else if (V_AHEAD) {
        cuda::Pipeline look = i + 1 < stages ? pipeline : held;
        if (V_AHEAD == 1) look.wait_until_full();
        StageView<S>(block, me, look.stage()).load_unit(words[0], 0, 0);
      }
#pragma unroll
      for (int step = 0; step < 2; step += V_STEPS) {
        cuda::wgmma_wait<V_STEPS == 2 ? 1 : 3>();
        cuda::pin(words[unit % 2]);
#pragma unroll
        for (int j = step; j < step + V_STEPS; ++j) {
#ifdef V_NODECODE
          for (int q = 0; q < 4; ++q)
            a[unit % 2 * 2 + j][q] = words[unit % 2][q] & (j ? 0x87878787 : 0x8e8e8e8e);
#else
          decode_step(words[unit % 2][2 * j], words[unit % 2][2 * j + 1], a[unit % 2 * 2 + j]);
#endif
          cuda::pin(a[unit % 2 * 2 + j]);
        }
        cuda::wgmma_fence();
#pragma unroll
        for (int j = step; j < step + V_STEPS; ++j) {
          cuda::wgmma(sums[b], a[unit % 2 * 2 + j], stage.x_at(k + j * cuda::kWgmmaDepth),
                      k > 0 || j > 0 || accumulate || i > 0);
        }
        cuda::wgmma_commit();
        if (unit == 1 && step + V_STEPS == 2) pipeline.release(previous, i > 0);
      }
    }
    previous = current;
  }
  cuda::wgmma_wait<0>();
#pragma unroll
  for (auto& block_sums : sums) cuda::pin(block_sums);
  pipeline.release(previous);
}

template <class S>
__device__ __forceinline__ void multiply_per_channel(const Block& block, const Consumer<S>& me,
                                                     cuda::Pipeline& pipeline, int stages,
                                                     Totals<S>& totals) {
  constexpr int kOtherRegisters = 38;
  constexpr bool kTwoSetsFit = 2 * S::kBlocks * S::kSums + kOtherRegisters <= S::kConsumerRegisters;
  // Warpgroups promote at different times, so that the others keep the tensor cores busy.
  const int period = block.p.stages_per_promotion;
  int run = min(stages, period - me.group_n * period / S::kGroupsN);
  clear<S>(totals);
  if constexpr (kTwoSetsFit) {
    Totals<S> sums;
    clear<S>(sums);
    for (; run > 0; stages -= run, run = min(stages, period)) {
      multiply_stages<S>(block, me, pipeline, run, false, sums);
#pragma unroll
      for (int b = 0; b < S::kBlocks; ++b) add_scaled(totals[b], sums[b], {1, 1});
    }
  } else {
    TopHalves<S::kSums> tops[S::kBlocks];
    for (; run > 0; run = min(stages, period)) {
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
  clear<S>(totals);
#pragma unroll 1
  for (int i = 0; i < stages; ++i, pipeline.advance(S::kGroupsK)) {
    const StageView<S> stage(block, me, pipeline.stage());
    uint32_t words[2][4];
    const auto load_span = [&](int span) {
      stage.load_unit(words[0], span % S::kBlocks, span / S::kBlocks * kSpan);
      stage.load_unit(words[1], span % S::kBlocks, span / S::kBlocks * kSpan + kUnitDepth);
    };
    pipeline.wait_until_full();
    load_span(0);
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      const int b = span % S::kBlocks;
      uint32_t a[4][4];
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        decode_step(words[step / 2][step % 2 * 2], words[step / 2][step % 2 * 2 + 1], a[step]);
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
        if (step == 3 && span + 1 < kSpans) load_span(span + 1);
        cuda::wgmma_wait<0>();
        cuda::pin(sums);
        if (step == 3 && span + 1 == kSpans) pipeline.release(pipeline.stage());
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

// Adds zero points times group sums. Lane 4*g + t takes group t of each step's four, and splits its
// zero points in two bfloat16 parts, as the sums are split.
template <class S>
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
        const int index = (4 * step + cuda::lane_index() % 4) * S::kChannels + me.channel(b);
        const float2 zeros = in_decoded_units(
            cuda::load_shared_pair(stage.base + S::kXBytes, index, block.p.output.scale_dtype));
        const uint32_t even = cuda::split_in_bfloat16(zeros.x);
        const uint32_t odd = cuda::split_in_bfloat16(zeros.y);
        a[step][0] = a[step][2] = even;
        a[step][1] = a[step][3] = odd;
        cuda::pin(a[step]);
      }
      float sums[S::kSums] = {};
      cuda::pin(sums);
      cuda::wgmma_fence();
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        cuda::wgmma_bfloat16(sums, a[step], stage.x_at(step * cuda::kWgmmaDepth));
      }
      cuda::wgmma_commit();
      cuda::wgmma_wait<0>();
      cuda::pin(sums);
      add_scaled(totals[b], sums, {1, 1});
    }
    pipeline.release(pipeline.stage());
  }
}

template <class S>
__device__ __forceinline__ void multiply_tile(const Block& block, const Consumer<S>& me,
                                              cuda::Pipeline& pipeline, Totals<S>& totals) {
  const auto my_turns = [&](int stages) { return ceil_div(stages - me.group_k, S::kGroupsK); };
  const int depth = block.p.depth_stages.count(block.rank_k);
  // Overlapping the decode takes more registers than the most crowded tiles have.
  if constexpr (S::kGroupsize == 0 && S::kConsumerRegisters >= 64) {
    multiply_per_channel<S>(block, me, pipeline, my_turns(depth), totals);
  } else {
    multiply_in_groups<S>(block, me, pipeline, my_turns(depth), totals);
    if constexpr (S::kZeroStages) {
      const int turns = my_turns(depth + block.p.zero_stages.count(block.rank_k)) - my_turns(depth);
      add_zero_points<S>(block, me, pipeline, turns, totals);
    }
  }
}

}  // namespace paddle_tune::fp8int4
