// What other ops and the tuner need of the block-scaled GEMMs, beside their schemas.
#pragma once

#include <cstdint>
#include <string>

#include "core/keys.h"
#include "gemm/block_scaled.h"

namespace paddle_tune::fp8_block {

// As core/dispatch.h asks.
struct Op {
  using Problem = gemm::block_scaled::Problem;
  using Args = gemm::block_scaled::Args;

  static const std::vector<const gemm::block_scaled::Family*>& families();
  static void check_device(const DeviceInfo& device);
  static Keys<Problem> keys();
  static void check_sizes(const Problem& problem);
  static int64_t last_rung(const Problem& problem);
};

// All of the problem but M, from the shapes of the weights and of their scales.
Op::Problem checked_problem(gemm::RowLayout layout, const char* name, const Shape& weights);
void check_weight_scales(const char* name, const Shape& scales, const Op::Problem& problem);

// The M of the key that a call looks up, from its rows (masked: of one expert).
int64_t looked_up_m(const std::string& layout, int64_t rows, int experts, int64_t expected_m);

}  // namespace paddle_tune::fp8_block
