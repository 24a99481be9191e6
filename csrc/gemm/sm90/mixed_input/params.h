// The one parameter of the mixed-input kernel.
#pragma once

#include <cuda.h>

#include "gemm/epilogue/activation.h"
#include "gemm/epilogue/output.h"
#include "gemm/fusion.h"
#include "gemm/sm90/plan.h"

namespace paddle_tune::gemm::mixed_input {

constexpr int kOnesBytes = 64 * 32;

// Byte offsets in shared memory, which begins with the stages. A stage holds x, weights, group
// scales and zero points, in that order.
struct SharedLayout {
  int stage_bytes;
  int scale_bytes;  // The room for one stage's group scales.
  int results;      // Staging boxes, or the split-K buffer; 0 if that reuses the stages.
  int vectors;      // The tile's channel scales, bias and token scales.
  int constants;    // The format's, or an operand of e4m3 ones if x is summed in the main loop.
  int barriers;
  int total;
};

// Per channel: how many stages a run of wgmmas takes before it is promoted, and how many runs pass
// before the accumulator starts from zero. See mainloop/channel_scales.cuh.
struct Promotion {
  int stages, runs;
};

// Byte offsets in shared memory.
struct FusedLayout {
  int staging;  // For a gated store: the tile's gates and ups.
  int sources;  // For gathered rows: each queued tile's tokens.
  int ends;     // For a sort: each expert's.
};

// What only a fused call reads.
struct Fused {
  FusedLayout shared;
  Activation activation;
  unsigned x_row_bytes;
  const char* x;
  ExpertChoices choices;
};

struct Params : KernelPlan {
  Output output;
  SharedLayout shared;
  int x_bytes;  // Those of a stage that are loaded.
  // For a format whose groupsize is a run-time value: a stage's bytes of scales and zero points,
  // and the logarithm of the K that a row of them covers.
  int group_bytes, group_shift;
  cuda::Shares zero_stages;  // Those that follow K's in a wide tile: see group_sums.h.
  Promotion promotion;
  int prefetch_stages;     // The most that an adaptive tile prefetches.
  uint32_t two_to_the_16;  // A factor that the compiler cannot turn into a shift.
  bool has_zero_points, weights_are_unsigned;
  bool out_outgrows_l2;
  bool gathers, sorts;
  Fused fused;  // Last: each 64 bytes that a call reads are a miss in the constant cache.
  CUtensorMap x, weight, scale, zero_points, group_sums, out;
};

// The host fills the longest of these, and a kernel takes as many bytes of it as its own has.
template <int kWidths>
struct AdaptiveParams : Params {
  CUtensorMap x_by_width[kWidths];
};

// After the work queue: see AdaptiveCta.
constexpr int kAdaptiveBarrierBytes = (1 + 2 * kQueuedWork) * 8;

}  // namespace paddle_tune::gemm::mixed_input
