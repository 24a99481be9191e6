// The weights of a 4-bit GEMM, in any format: one matrix, or one for each expert.
#pragma once

#include <optional>

#include "core/checks.h"
#include "gemm/mixed_input.h"

namespace paddle_tune::four_bit {

using gemm::Format;
using gemm::RowLayout;
using gemm::mixed_input::Args;

using gemm::mixed_input::Problem;

// Experts add a first dimension to each tensor.
struct Weights {
  Tensor weight;                      // int8 [N/2,K]
  Tensor scale;                       // [N], or [ceil(K/groupsize),N]
  Tensor decode_scales;               // uint8. MXFP4: table offsets. Rounded int4: tables.
  std::optional<Tensor> zero_points;  // Like scale; only with scale groups.
  std::optional<Tensor> bias;         // [N]
  int groupsize = -1;                 // 32, 64, 128; -1 or 0 for one scale a channel.
};

// What errors call them.
struct Names {
  const char *weight = "weight", *scale = "scale", *table_offsets = "table_offsets",
             *zero_points = "zero_points", *bias = "bias", *tables = "tables";
};

// An op's way to read its weights.
struct Form {
  Format format;
  RowLayout layout;
  Names names = {};

  bool has_experts() const { return layout != RowLayout::kDense; }
  bool has_decode_scales() const { return format != Format::kInt4; }
  const char* decode_scales_name() const {
    return format == Format::kMxfp4 ? names.table_offsets : names.tables;
  }

  // All of the problem but its rows, from the packed weight's shape. Sizes may be unknown.
  Problem checked_problem(const Weights& weights) const;
  void check_shapes(const Weights& weights, const Problem& problem) const;  // Of the rest.
  void check_dtypes(const Weights& weights) const;
  void check_placement(const Weights& weights, const Placement& placement) const;
};

// The arguments that checked weights give.
Args args_of(const Weights& weights, const Problem& problem);

}  // namespace paddle_tune::four_bit
