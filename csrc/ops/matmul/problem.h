// One matmul or addmm after its arguments were checked, and the kernel families that run it.
#pragma once

#include <cstdint>

#include "core/backend.h"
#include "ops/matmul/op.h"

namespace paddle_tune::matmul {

struct Problem {
  int64_t m = 0, n = 0, k = 0;     // Each from 1 to 2^31 - 1.
  DType dtype = DType::kBFloat16;  // Of every operand: float16, bfloat16 or float32.
  bool transposed = false;         // b lies in memory as [N,K].
  Bias bias = Bias::kNone;
  bool tf32 = false;  // Only with float32.

  int variant_id() const {
    return static_cast<int>(dtype) << 4 | static_cast<int>(bias) << 2 | transposed << 1 | tf32;
  }
};

// Everything is dense and row-major, and may be aligned to no more than an element.
struct Args {
  Problem problem;
  const void* a = nullptr;     // [M,K]
  const void* b = nullptr;     // [K,N] or [N,K]
  const void* bias = nullptr;  // [N], [M,N], or null.
  void* out = nullptr;         // [M,N]
  void* workspace = nullptr;   // Backend::workspace_bytes, uninitialised.
};

using Family = Backend<Problem, Args>;

const Family& cpu_family();
const Family& cublaslt_family();  // Only in a CUDA build.

}  // namespace paddle_tune::matmul
