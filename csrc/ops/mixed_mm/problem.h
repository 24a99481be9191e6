// One GEMM of 16-bit activations and 8-bit integer weights after its arguments were checked, and
// the kernel families that run it.
#pragma once

#include <cstdint>

#include "core/backend.h"
#include "core/dtype.h"

namespace paddle_tune::mixed_mm {

struct Problem {
  int64_t m = 0, n = 0, k = 0;     // Each below 2^30; N and K are multiples of 16.
  DType dtype = DType::kBFloat16;  // Of a and out: float16 or bfloat16.
  bool transposed = false;         // Whether b lies in memory as [N,K].
};

// Everything is dense. On a GPU, every pointer is 16-byte aligned.
struct Args {
  Problem problem;
  const void* a = nullptr;              // [M,K]
  const void* b = nullptr;              // [K,N], or [N,K] if transposed
  bool is_signed = true;                // int8, or else uint8
  const void* scale = nullptr;          // [N], or null.
  DType scale_dtype = DType::kFloat16;  // float16, bfloat16 or float32
  void* out = nullptr;                  // [M,N]
};

using Family = Backend<Problem, Args>;

const Family& cpu_family();
const Family& wgmma_family();  // Hopper; only in a CUDA build.

}  // namespace paddle_tune::mixed_mm
