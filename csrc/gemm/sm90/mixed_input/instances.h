// The compiled instances of the mixed-input kernel, as the host sees them.
#pragma once

#include <cuda.h>

#include "gemm/sm90/mixed_input/tiles.h"

namespace paddle_tune::gemm::mixed_input {

// One weight format in one scale mode. Each file in instances/ defines one, with instances_of.
struct Instances {
  const void* (*kernel)(int tile, bool zero_points);  // Null where that is not compiled.
  CUtensorMap (*weight_map)(const Args&, const Tile&, int cluster_m);
  float divisor;
  bool needs_promotion, multicasts;
  int decode_clocks;
  DecodeScales decode_scales;
};

extern const Instances kInt4Channel, kInt4Group32, kInt4Group64, kInt4Group128;
extern const Instances kMxfp4, kRoundedInt4;
extern const Instances kInt8Float16[2], kInt8BFloat16[2];  // [K,N], then transposed.

inline const Instances& instances_for(const Problem& problem) {
  const auto& int8 = problem.x_dtype == DType::kFloat16 ? kInt8Float16 : kInt8BFloat16;
  switch (problem.format) {
    case Format::kMxfp4:
      return kMxfp4;
    case Format::kRoundedInt4:
      return kRoundedInt4;
    case Format::kInt8:
      return int8[0];
    case Format::kInt8Transposed:
      return int8[1];
    case Format::kInt4:
      break;
  }
  if (problem.groupsize == 0) return kInt4Channel;
  return problem.groupsize == 32   ? kInt4Group32
         : problem.groupsize == 64 ? kInt4Group64
                                   : kInt4Group128;
}

}  // namespace paddle_tune::gemm::mixed_input
