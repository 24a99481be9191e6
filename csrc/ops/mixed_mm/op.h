// out = (a @ b) * scale, for 16-bit activations and 8-bit integer weights.
#pragma once

#include <optional>
#include <string>

#include "core/call.h"
#include "core/tensor.h"

namespace paddle_tune::mixed_mm {

struct Operands {
  Tensor a;                     // [...,K], float16 or bfloat16
  Tensor b;                     // [K,N], int8 or uint8: dense, or the transposed view of [N,K]
  std::optional<Tensor> scale;  // [N] or [1,N]
};

// Reads only shapes, which may be unknown, so inference can use it.
Shape output_shape(const Operands& operands);

// Checks everything, picks a config and launches it.
void gemm(const Operands& operands, const Tensor& out, const CallOptions& options);

// The op part of this variant's keys: "mixed_mm.bfloat16", "mixed_mm.float16.t".
std::string op_name(DType dtype, bool transposed);

}  // namespace paddle_tune::mixed_mm
