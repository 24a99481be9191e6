// What every scheduler takes, and what it hands out.
#pragma once

#include "cuda/tiling.h"
#include "gemm/routing.h"

namespace paddle_tune::gemm {

constexpr int kWidestWindow = 256;  // The experts whose routing a scheduler reads at once.

// A call's output tiles. Cluster i takes positions i, i + clusters, ... of the raster.
struct TileSpace {
  Routing routing;
  cuda::Raster raster;  // Of clusters. With experts: as if one of them had all of Routing::rows.
  cuda::ClusterShape cluster;
  int clusters;  // In the grid.
};

struct CtaPlace {
  int cluster, rank_m, rank_n;
};

// One output tile.
struct alignas(16) Work {
  int token, channel, expert;  // Masked: `token` counts within the expert's matrix.
  int16_t tokens;              // The real ones, which come first; negative after the last tile.
  bool shares_weights = true;  // Whether the cluster's CTAs along M have the same expert.
  bool is_half = false;        // Whether it has only half a tile's channels.
};

}  // namespace paddle_tune::gemm
