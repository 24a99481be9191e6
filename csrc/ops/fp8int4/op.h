// out = out_scale * x_scale[m] * sum_k x[m,k] * (q[k,n] * scale + zero_points) + bias[n]
#pragma once

#include <optional>
#include <string>

#include "core/call.h"
#include "core/tensor.h"

namespace paddle_tune::fp8int4 {

struct Operands {
  Tensor x;                           // [...,K] e4m3
  Tensor weight;                      // [N/2,K] int8
  Tensor scale;                       // [N], or [ceil(K/groupsize),N]
  std::optional<Tensor> zero_points;  // Like scale; only with groups.
  std::optional<Tensor> bias;         // [N]
  std::optional<Tensor> x_scale;      // float32 [...], [...,1] or flat
  int groupsize = -1;                 // 32, 64, 128; -1 or 0 for one scale a channel.
  float out_scale = 1;
  bool fast_accum = false;  // Groups ignore it.
};

// Reads only shapes, which may be unknown, so inference can use it.
Shape output_shape(const Operands& operands);

// Checks everything, picks a config and launches it.
void gemm(const Operands& operands, const Tensor& out, const CallOptions& options);

// The op part of this variant's keys, such as "scaled_gemm_f8_i4_f16.g128.zeros".
std::string op_name(int groupsize, bool zero_points, bool fast_accum);

}  // namespace paddle_tune::fp8int4
