// What the ops with experts share about their keys.
#pragma once

#include <algorithm>

#include "core/cell.h"
#include "core/error.h"
#include "core/integer.h"
#include "gemm/routing.h"

namespace paddle_tune {

// The M of the key that a call looks up, from its rows (masked: of one expert).
inline int64_t key_m(gemm::RowLayout layout, int64_t rows, int experts, int64_t expected_m = 0) {
  using gemm::RowLayout;
  experts = std::max(experts, 1);
  if (layout == RowLayout::kMasked) return std::min(std::max<int64_t>(expected_m, 1), rows);
  if (layout == RowLayout::kOffsets) return gemm::offsets_key_m(rows, experts);
  return layout == RowLayout::kContiguous ? ceil_div(rows, experts) : rows;
}

// A larger expected_m is a server's capacity, and says nothing more about the real counts.
inline int64_t last_rung_of(gemm::RowLayout layout) {
  return layout == gemm::RowLayout::kMasked ? 1024 : kLadder.back();
}

inline void check_expected_m(int64_t expected_m) {
  if (expected_m < 0) fail("expected_m is ", expected_m, ", but must be a count of rows");
}

}  // namespace paddle_tune
