// The shapes of packed MXFP4 weights. Sizes may be unknown.
#pragma once

#include "core/checks.h"
#include "gemm/formats/mxfp4.h"

namespace paddle_tune::mxfp4 {

using gemm::mixed_input::kMxfp4Groupsize;

inline void check_whole_groups(int64_t k, const char* source = nullptr) {
  if (k <= 0 || k % kMxfp4Groupsize == 0) return;
  fail("K=", k, source ? concat(" (from ", source, ')') : "", " is not a multiple of ",
       kMxfp4Groupsize, ", MXFP4's scale group; pad it to ", round_up(k, kMxfp4Groupsize));
}

// From [...,N].
inline Shape table_offsets_shape(const Shape& channels, int64_t k) {
  const Shape pairs_of_groups =
      channels.without_last().with_last(blocks_in(k, 2 * kMxfp4Groupsize));
  return pairs_of_groups.with_last(channels.back()).with_last(2);
}

}  // namespace paddle_tune::mxfp4
