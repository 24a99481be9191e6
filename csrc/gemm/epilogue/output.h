// Where a GEMM's sums go, and what is done to them on the way.
#pragma once

#include "core/dtype.h"

namespace paddle_tune::gemm {

// out[m,n] = sum * factor * channel_scale[n] * x_scale[m] + bias[n], less any array that is null.
struct Output {
  void* data;
  const void* channel_scale;
  const void* bias;
  const float* x_scale;
  float factor;
  int n;
  DType dtype, scale_dtype, bias_dtype;
};

}  // namespace paddle_tune::gemm
