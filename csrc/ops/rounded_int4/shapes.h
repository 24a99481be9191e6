// The shapes of rounded int4 weights. Sizes may be unknown.
#pragma once

#include "core/checks.h"
#include "gemm/formats/rounded_int4.h"

namespace paddle_tune::rounded_int4 {

constexpr const char* kTablesForm = "[ceil(K/128), N, 8]";

inline Shape tables_shape(int64_t n, int64_t k) {
  using namespace gemm::mixed_input;
  return {blocks_in(k, kRoundedGroupsize), n, kRoundedTableBytes};
}

}  // namespace paddle_tune::rounded_int4
