// The one parameter of the kernels for few tokens.
#pragma once

#include "core/dtype.h"
#include "gemm/epilogue/activation.h"
#include "gemm/formats/format.h"
#include "gemm/routing.h"

namespace paddle_tune::moe::few_tokens {

constexpr int kMostChoices = 32;  // One a lane.
constexpr int kMostRows = 4;      // Of a segment, which is some of an expert's choices.
constexpr int kMostGateUpWarps = 8, kMostDownWarps = 16;
constexpr int kStages = 3;        // Of a warp's ring. More would leave room for fewer warps.
constexpr int kSpareBytes = 384;  // Before x in shared memory, and never written.
constexpr int kStageK = 128;      // K is a multiple of half of this.

// [experts][rows][N], with `channel_bytes` for each. Null if the weight has none.
struct GroupArray {
  const char* data;
  int channel_bytes;
  int offset = 0, stage_bytes = 0;  // In shared memory: [segments][rows][strips][16]
};

struct Params {
  // The GEMM. A row of the group arrays covers 2^group_row_shift values of K.
  const char *x, *codes;
  GroupArray scales, zero_points;
  const char* channel_scales;  // Null for int4 in groups that is packed for fp8 x.
  const void* bias;
  DType x_dtype, scale_dtype, bias_dtype;  // `scale_dtype` is float32 but for that packing.
  gemm::Format format;
  int n, k, groupsize, group_rows, group_row_shift;
  unsigned strip_bytes, code_bytes;  // Of all K, and of a stage.

  // The layer. Between the GEMMs, each choice has a row.
  gemm::Routing ids;  // Only its values and their stride.
  const void* weights;
  DType weight_dtype, out_dtype;
  int choices, top_k, experts;
  gemm::Activation activation;
  const float* row_scales;  // Of down's float16 x, or null.
  void* out;

  int most_rows;  // Of a segment: a power of two.
  // Shared memory begins with each warp's ring of codes.
  int x_offset, x_pitch;      // [rows][K], in whole stages
  int channel_scales_offset;  // [segments][strips][16], with room for float32
  int sums_offset;            // [segments + warps][strips][most_rows][16]
  int weights_offset;         // down: [kMostChoices], the router's
  int row_scales_offset;      // For fp8: [kMostChoices], then each warp's largest value
};

struct Kernels {
  const void *gate_up, *down;
};

Kernels kernels_for(DType dtype);  // That x is multiplied in: bfloat16, float16 or e4m3.

}  // namespace paddle_tune::moe::few_tokens
