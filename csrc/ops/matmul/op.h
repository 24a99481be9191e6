// out = a @ b + bias, in float16, bfloat16 or float32, for any M, N and K.
#pragma once

#include <optional>
#include <string>

#include "core/call.h"
#include "core/tensor.h"

namespace paddle_tune::matmul {

enum class Bias : int { kNone, kRow, kFull };

struct Operands {
  Tensor a;                    // [...,K]
  Tensor b;                    // [K,N]: dense, or the transposed view of a dense [N,K]
  std::optional<Tensor> bias;  // [N], or the shape of out
  bool tf32 = false;           // Lets a GPU round float32 operands to TF32.
};

// Reads only shapes, which may be unknown, so inference can use it.
Shape output_shape(const Operands& operands);

// Checks everything, picks a config and launches it.
void gemm(const Operands& operands, const Tensor& out, const CallOptions& options);

// The op part of this variant's keys: "matmul.bfloat16", "addmm.float32.t.full.tf32".
std::string op_name(DType dtype, bool transposed, Bias bias, bool tf32);

// The version of the cuBLASLt that GPU calls use, loading it if need be; 0 if there is none.
int cublaslt_version();

}  // namespace paddle_tune::matmul
