// The epilogue that activates a tile of 128 gates and their ups, and narrows it to e4m3. A lane has
// each of its gates' ups, and four lanes have a row, which is one scale group.
#pragma once

#include <cuda_fp8.h>

#include "gemm/sm90/block_scaled/cta.cuh"
#include "gemm/sm90/epilogue/tma_store.cuh"

namespace paddle_tune::gemm::block_scaled {

constexpr int kLaneActivations = kBlock / 2;                   // Ordered as wgmma's sums.
constexpr float kLargestE4M3 = 448, kSmallestAbsmax = 1e-10f;  // As in the separate step.

template <Gate kGate>
__device__ __forceinline__ void activate(Activation activation,
                                         const float (&totals)[2 * kLaneActivations],
                                         float (&values)[kLaneActivations]) {
  activation.gate = kGate;
#pragma unroll
  for (int i = 0; i < kLaneActivations; ++i)
    values[i] = activation(totals[i], totals[kLaneActivations + i]);
}

// The scale of the lane's first (0) or second (1) row. fmaxf passes over a NaN.
__device__ __forceinline__ float row_scale(const float (&values)[kLaneActivations], int row) {
  float even = kSmallestAbsmax, odd = 0;
#pragma unroll
  for (int i = 2 * row; i < kLaneActivations; i += 4) {
    even = fmaxf(even, fabsf(values[i]));
    odd = fmaxf(odd, fabsf(values[i + 1]));
  }
  float largest = fmaxf(even, odd);
  largest = fmaxf(largest, __shfl_xor_sync(cuda::kAllLanes, largest, 1));
  largest = fmaxf(largest, __shfl_xor_sync(cuda::kAllLanes, largest, 2));
  return largest * (1 / kLargestE4M3);
}

__device__ __forceinline__ void stage_two_e4m3(uint32_t address, float2 values) {
  const uint16_t codes = __nv_cvt_float2_to_fp8x2(values, __NV_SATFINITE, __NV_E4M3);
  asm volatile("st.shared.b16 [%0], %1;" ::"r"(address), "h"(codes) : "memory");
}

// By a whole warpgroup, whose 64 rows of 128 bytes are one of its `boxes`.
template <class B, class Boxes>
__device__ __forceinline__ void store_activated(const B& cta, const Work& work, int warp,
                                                const float (&totals)[2 * kLaneActivations],
                                                const Boxes& boxes) {
  const Params& p = cta.p;
  float values[kLaneActivations];
  if (__builtin_expect(p.activation.gate == Gate::kGeluTanh, false)) {
    activate<Gate::kGeluTanh>(p.activation, totals, values);
  } else {
    activate<Gate::kSilu>(p.activation, totals, values);
  }
  const float scales[] = {row_scale(values, 0), row_scale(values, 1)};
  // An exact division is a call, for which there are no registers.
  const float inverses[] = {__fdividef(1, scales[0]), __fdividef(1, scales[1])};

  const int lane = cuda::lane_index(), pair = lane % 4;
  const int first_row = warp / cuda::kWarpgroupWarps * cuda::kWgmmaRows;
  const int box_row = warp % cuda::kWarpgroupWarps * 16 + lane / 4;
  boxes.begin();
#pragma unroll
  for (int i = 0; i < kLaneActivations; i += 2) {
    const int chunk = i / 4, row = i / 2 % 2;
    const uint32_t piece = address_in_box(boxes.buffer(0), box_row, chunk / 2 * 16) + 2 * pair;
    stage_two_e4m3(piece + row * 8 * kBlock + chunk % 2 * 8,
                   {values[i] * inverses[row], values[i + 1] * inverses[row]});
  }
  boxes.template send<1>(
      0, p.out, [&](int) { return cta.out_at(work, B::out_columns(work.channel), first_row); },
      p.out_outgrows_l2 ? cuda::Eviction::kFirst : cuda::Eviction::kNormal);

  // A cluster's last tile may lie past N.
  const int row = first_row + box_row + 8 * pair;
  const int groups = static_cast<int>(p.args.problem.n) / B::kChannels;
  const int group = work.channel / B::kChannels;
  const int64_t out_row = cta.matrix(work) * p.routing.rows + work.token + row;
  cuda::store_if(pair < 2 && row < work.tokens && group < groups,
                 p.args.out_scales + out_row * groups + group,
                 __float_as_uint(pair ? scales[1] : scales[0]));
}

}  // namespace paddle_tune::gemm::block_scaled
