// One activation quantisation after its arguments were checked.
//
// scale = max(absmax, 1e-10) / 448 and out = e4m3(x * (1 / scale)), all in float32, rounding to
// nearest even and saturating. A NaN stays a NaN and does not count towards absmax.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/device.h"
#include "core/dtype.h"
#include "core/integer.h"

namespace paddle_tune::quantize_fp8 {

constexpr float kLargestE4M3 = 448;
constexpr float kSmallestAbsmax = 1e-10f;

// g * sigmoid(alpha * g) * (u + up_offset), with g at most `limit` and u within it. The defaults
// give silu(gate) * up.
struct Swiglu {
  float alpha = 1, limit = INFINITY, up_offset = 0;

  PADDLE_TUNE_HOST_DEVICE float operator()(float gate, float up) const {
    // Not fmin, which would hide a NaN.
#ifdef __CUDA_ARCH__
    float sigmoid;
    asm("min.NaN.f32 %0, %0, %2; min.NaN.f32 %1, %1, %2; max.NaN.f32 %1, %1, %3;"
        : "+&f"(gate), "+&f"(up)
        : "f"(limit), "f"(-limit));
    asm("ex2.approx.ftz.f32 %0, %1; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;"
        : "=f"(sigmoid)
        : "f"(gate * (-alpha * static_cast<float>(M_LOG2E))));
    return gate * sigmoid * (up + up_offset);
#else
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
    return gate / (1 + std::exp(-alpha * gate)) * (up + up_offset);
#endif
  }
};

// Dense, row-major and not empty. On a GPU, x and out are 16-byte aligned.
struct Args {
  int64_t m = 0, k = 0;            // K is a multiple of 16.
  int groupsize = 0;               // 128, or 0 for one scale a token.
  DType dtype = DType::kBFloat16;  // Of x: float16, bfloat16 or float32.
  const void* x = nullptr;         // [M,K]
  void* out = nullptr;             // [M,K] e4m3
  float* scales = nullptr;         // [M] or [M,ceil(K/128)]
  bool swiglu = false;             // x is then [M,2K], gates first, and goes through `activation`.
  Swiglu activation;
  // Unless null, the rows from this many on need not be quantised.
  const int32_t* real_rows = nullptr;
};

void run_on_cpu(const Args& args);
void run_on_gpu(const Args& args, const DeviceInfo& device, Stream stream);  // CUDA builds only.

}  // namespace paddle_tune::quantize_fp8
