// One fp8 x int4 GEMM after its arguments were checked, and the kernel families that run it.
#pragma once

#include <cstdint>

#include "core/backend.h"
#include "core/dtype.h"

namespace paddle_tune::fp8int4 {

struct Problem {
  int64_t m = 0, n = 0, k = 0;  // Each below 2^31; N and K are multiples of 16.
  int groupsize = 0;            // 32, 64, 128, or 0 for one scale a channel.
  bool zero_points = false;     // Only with groups.
  bool fast_accum = false;      // Only per channel: groups promote at every scale anyway.
};

// Everything is dense and row-major. On a GPU, every pointer but x_scale is 16-byte aligned.
struct Args {
  Problem problem;
  const void* x = nullptr;            // [M,K] e4m3
  const void* weight = nullptr;       // See layout.h.
  const void* scale = nullptr;        // [N] or [ceil(K/groupsize),N]
  const void* zero_points = nullptr;  // Shape and dtype of scale, or null.
  const void* bias = nullptr;         // [N], or null.
  const float* x_scale = nullptr;     // [M], or null.
  void* out = nullptr;                // [M,N]
  void* workspace = nullptr;          // Backend::workspace_bytes, uninitialised.
  float out_scale = 1;
  DType scale_dtype = DType::kFloat16;  // float16, bfloat16 or float32
  DType bias_dtype = DType::kBFloat16;  // likewise
  DType out_dtype = DType::kBFloat16;   // float16 or bfloat16
};

// The least time that a call's bytes take, at the 90% of the memory bus's peak that kernels reach.
inline double memory_us(const Problem& problem, const DeviceInfo& device) {
  const double bytes = problem.n * (problem.k / 2.0) + problem.m * (problem.k + 2.0 * problem.n);
  return bytes / (0.9 * device.memory_bytes_per_second) * 1e6;
}

using Family = Backend<Problem, Args>;

const Family& cpu_family();
const Family& wgmma_family();  // Hopper; only in a CUDA build.
const Family& mma_family();    // Ada and every later card; only in a CUDA build.

}  // namespace paddle_tune::fp8int4
