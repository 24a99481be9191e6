// One activation quantisation after its arguments were checked.
//
// scale = max(absmax, 1e-10) / 448 and out = e4m3(x * (1 / scale)), all in float32, rounding to
// nearest even and saturating. A NaN stays a NaN and does not count towards absmax.
#pragma once

#include <cstdint>

#include "core/device.h"
#include "core/dtype.h"

namespace paddle_tune::quantize_fp8 {

constexpr float kLargestE4M3 = 448;
constexpr float kSmallestAbsmax = 1e-10f;

// Dense, row-major and not empty. On a GPU, x and out are 16-byte aligned.
struct Args {
  int64_t m = 0, k = 0;            // K is a multiple of 16.
  int groupsize = 0;               // 128, or 0 for one scale a token.
  DType dtype = DType::kBFloat16;  // Of x: float16, bfloat16 or float32.
  const void* x = nullptr;         // [M,K]
  void* out = nullptr;             // [M,K] e4m3
  float* scales = nullptr;         // [M] or [M,ceil(K/128)]
};

void run_on_cpu(const Args& args);
void run_on_gpu(const Args& args, const DeviceInfo& device, Stream stream);  // CUDA builds only.

}  // namespace paddle_tune::quantize_fp8
