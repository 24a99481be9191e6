// The main loops for one scale a channel, which promote only as often as the error bound needs.
#pragma once

#include "gemm/sm90/mixed_input/stage.cuh"

namespace paddle_tune::fp8int4 {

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

}  // namespace paddle_tune::fp8int4
