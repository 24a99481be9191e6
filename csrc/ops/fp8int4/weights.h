// Quantising, packing and unpacking int4 weights. These run on the CPU.
#pragma once

#include "core/tensor.h"

namespace paddle_tune::fp8int4 {

// These check their argument, whose sizes may be unknown. Here and below, a stack of experts adds a
// first dimension to each tensor.
Shape packed_shape(const Shape& k_by_n);                                 // [N/2,K]
Shape unpacked_shape(const Shape& packed, const char* name = "weight");  // [K,N]
Shape scale_shape(const Shape& k_by_n, int groupsize);  // [N], or [ceil(K/groupsize),N]

enum class Method {
  kAbsmax,  // scale = absmax / 7, rounded to its dtype; q = w / scale, halves away from zero.
  kMse,  // The scale, of either sign, is searched for the least squared error; q is within -8..7.
};

// w and scale are each float32, float16 or bfloat16.
void quantize(const Tensor& w, int groupsize, Method method, const Tensor& weight,
              const Tensor& scale);

void pack(const Tensor& q, const Tensor& weight);  // q is int8 [K,N], within -8..7.
void unpack(const Tensor& weight, const Tensor& q);

// 0 for one scale a channel, which callers spell -1 or 0.
int checked_groupsize(int groupsize);

}  // namespace paddle_tune::fp8int4
