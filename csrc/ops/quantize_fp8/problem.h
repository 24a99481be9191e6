// The step that makes a GEMM's x, after its arguments were checked. It reads rows, may put them
// through a gated activation, and narrows them so that row = out * scale:
//
//   e4m3       scale = max(absmax, 1e-10) / 448, for the row or for each 128 values; it saturates
//   float16    scale = float16_row_scale(absmax), which keeps an MLP's sums within float16's range
//   bfloat16   no scale
//
// out = value * (1 / scale) in float32, rounded to nearest even. A NaN stays a NaN and does not
// count towards absmax.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/device.h"
#include "core/dtype.h"
#include "gemm/epilogue/activation.h"
#include "gemm/routing.h"

namespace paddle_tune::quantize_fp8 {

constexpr float kLargestE4M3 = 448;
constexpr float kSmallestAbsmax = 1e-10f;

constexpr float kLargestInFloat16Row = 8;

// The power of two that brings absmax to at least half of that, and below it.
PADDLE_TUNE_HOST_DEVICE inline float float16_row_scale(float absmax) {
  float power = fminf(fmaxf(absmax, 0x1p-100f), 0x1p100f);
  uint32_t bits;
  memcpy(&bits, &power, sizeof bits);
  bits &= 0x7f800000;
  memcpy(&power, &bits, sizeof bits);
  return power * (2 / kLargestInFloat16Row);
}

// What a GEMM left for the step that reads its output, in float32:
//   value = stored * channel_scales[expert,column] * (row_scales[row] * factor) +
//   bias[expert,column]
// Float16 sums have both scales, and others neither. On a GPU, [experts,columns] is 16-byte
// aligned.
struct Pending {
  const void* bias = nullptr;
  DType bias_dtype = DType::kBFloat16;  // float16, bfloat16 or float32
  const float *channel_scales = nullptr, *row_scales = nullptr;
  float factor = 1;
};

// Dense, row-major and not empty. On a GPU, x and out are 16-byte aligned.
struct Args {
  int64_t m = 0, k = 0;            // K is a multiple of 16.
  int groupsize = 0;               // 128 (only for e4m3), or 0 for one scale a token.
  DType dtype = DType::kBFloat16;  // Of x: float16, bfloat16 or float32.
  // Or float16, from a float16 x or a float32 one that is not gated; or bfloat16, from a gated
  // bfloat16 x.
  DType out_dtype = DType::kFloat8E4M3;
  const void* x = nullptr;  // [M,K]
  void* out = nullptr;      // [M,K]
  float* scales = nullptr;  // [M] or [M,ceil(K/128)]; none for bfloat16
  bool gated = false;       // x is then [M,2K], gates first, and goes through `activation`.
  gemm::Activation activation;
  Pending pending;        // Only of a gated x.
  gemm::Routing routing;  // Rows that are no expert's need not be written.
};

// Applies `pending` to `count` values of a row of `columns`, from `column` on.
void finish_on_cpu(const Pending& pending, const gemm::Routing& routing, int64_t row,
                   int64_t columns, int64_t column, int64_t count, float* values);

void run_on_cpu(const Args& args);
void run_on_gpu(const Args& args, const DeviceInfo& device, Stream stream);  // CUDA builds only.

}  // namespace paddle_tune::quantize_fp8
