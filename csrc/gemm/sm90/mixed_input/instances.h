// The compiled instances of the mixed-input kernels, as the host sees them. The .cu files in each
// format's folder register them when the library loads: see instance.cuh.
#pragma once

#include <cuda.h>

#include <vector>

#include "gemm/sm90/mixed_input/tiles.h"

namespace paddle_tune::gemm::mixed_input {

struct Kernel {
  Tile tile;
  const void* function = nullptr;  // Null where that tile is not compiled.
};

// Those for one weight format, type of x and scale mode.
struct Instances {
  std::vector<Kernel> kernels;  // In the order of the format's tiles.
  CUtensorMap (*weight_map)(const Args&, const Tile&, int cluster_m);
  float divisor;
  bool needs_promotion, multicasts, activates;
  int decode_clocks;
  DecodeScales decode_scales;
};

// Only the problem's format, x_dtype, groupsize and zero_points count. They may have no kernels.
const Instances& instances_for(const Problem& problem);
Instances& instances_to_fill(const Problem& problem);  // Only while the library loads.

}  // namespace paddle_tune::gemm::mixed_input
