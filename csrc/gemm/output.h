// What turns a sum into an output element, for both kernel families.
#pragma once

#include "gemm/formats/int4.h"
#include "gemm/mixed_input.h"

namespace paddle_tune::fp8int4 {

// out[m,n] = sum * factor * channel_scale[n] * x_scale[m] + bias[n], less any array that is null.
struct Output {
  void* data;
  const void* channel_scale;
  const void* bias;
  const float* x_scale;
  float factor;
  int m, n;
  DType dtype, scale_dtype, bias_dtype;
};

inline Output output_of(const Args& args) {
  return {args.out,
          args.problem.groupsize ? nullptr : args.scale,
          args.bias,
          args.x_scale,
          args.out_scale * kDecodedScale,
          static_cast<int>(args.problem.m),
          static_cast<int>(args.problem.n),
          args.out_dtype,
          args.scale_dtype,
          args.bias_dtype};
}

}  // namespace paddle_tune::fp8int4
