// The block-scaled fp8 GEMM, dense or grouped by expert. Kb = ceil(K/128) and Nb = ceil(N/128).
#pragma once

#include <cstdint>
#include <string>

#include "core/call.h"
#include "core/tensor.h"
#include "gemm/block_scaled.h"

namespace paddle_tune::fp8_block {

using namespace gemm::block_scaled;

struct Operands {
  Layout layout = Layout::kDense;
  Tensor lhs;              // e4m3 [M,K]; masked: [G,M,K]
  Tensor lhs_scales;       // float32 [M or more,Kb]; masked: [G,M or more,Kb]. Any strides.
  Tensor rhs;              // e4m3 [N,K]; grouped: [G,N,K]
  Tensor rhs_scales;       // float32 [Nb,Kb]; grouped: [G,Nb,Kb]
  Tensor routing;          // int32. Contiguous: m_indices [M]. Masked: masked_m [G].
  int64_t expected_m = 0;  // Masked: a hint of the rows in a group.
};

// Checks everything, picks a config and launches it. out is bfloat16.
void gemm(const Operands& operands, const Tensor& out, const CallOptions& options);

// The op part of this layout's keys, such as "fp8_grouped_masked.e32".
std::string op_name(Layout layout, int groups);

// Problem::m, for a call with these rows (masked: of one group).
int64_t key_m(Layout layout, int64_t rows, int groups, int64_t expected_m);

}  // namespace paddle_tune::fp8_block
