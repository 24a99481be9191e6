// Activations to e4m3, with one scale a token (groupsize -1 or 0) or one for each 128 values of K.
#pragma once

#include "core/tensor.h"

namespace paddle_tune::quantize_fp8 {

// For x [...,K], whose sizes may be unknown: [...] or [...,ceil(K/128)].
Shape scales_shape(const Shape& x, int groupsize);

// x is float16, bfloat16 or float32; out is e4m3, shaped like x; scales is float32.
void quantize(const Tensor& x, int groupsize, const Tensor& out, const Tensor& scales,
              Stream stream);

}  // namespace paddle_tune::quantize_fp8
