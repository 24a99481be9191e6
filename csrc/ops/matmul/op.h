// What matmul's kernel families and the bindings need of the op.
#pragma once

#include "core/tensor.h"

namespace paddle_tune::matmul {

enum class Bias : int { kNone, kRow, kFull };

// The version of the cuBLASLt that GPU calls use, loading it if need be; 0 if there is none.
int cublaslt_version();

}  // namespace paddle_tune::matmul
