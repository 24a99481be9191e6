// The one parameter of the Hopper kernel.
#pragma once

#include <cuda.h>

#include "cuda/tiling.h"
#include "gemm/output.h"

namespace paddle_tune::fp8int4 {

constexpr int kOnesBytes = 64 * 32;

// Byte offsets in shared memory, which begins with the stages. A stage holds x, weights, group
// scales and zero points, in that order.
struct SharedLayout {
  int stage_bytes;
  int scale_bytes;  // The room for one stage's group scales.
  int results;      // Staging boxes, or the buffer of a split sum; 0 if that reuses the stages.
  int vectors;      // The tile's channel scales, bias and token scales.
  int ones;         // An operand of e4m3 ones, where x is summed in the main loop.
  int barriers;
  int total;
};

struct WgmmaParams {
  CUtensorMap x, weight, scale, zero_points, group_sums, out;
  Output output;
  SharedLayout shared;
  cuda::Raster raster;  // Of clusters: each takes cluster_m by cluster_n tiles.
  cuda::ClusterShape cluster;
  int split_run;
  int clusters;  // In the grid.
  int stages;
  int x_bytes;                // Those of a stage that are loaded.
  cuda::Shares depth_stages;  // K, in stages.
  cuda::Shares zero_stages;   // Those that follow them in a wide tile: see group_sums.h.
  int stages_per_promotion;   // Per channel only.
  cuda::Prefetch prefetch;
  bool weights_read_once;
  bool weights_are_unsigned;  // For formats that have the choice.
};

}  // namespace paddle_tune::fp8int4
