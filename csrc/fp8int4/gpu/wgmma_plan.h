// A config of the Hopper kernel, and all that it implies for a problem on a card.
#pragma once

#include <string>

#include "fp8int4/gpu/wgmma_params.h"
#include "fp8int4/gpu/wgmma_tiles.h"

namespace paddle_tune::fp8int4 {

struct WgmmaChoice {
  int tile = -1;  // In kWgmmaTiles.
  cuda::ClusterShape cluster;
  int resident = 1;  // The blocks that share a multiprocessor's shared memory.

  static WgmmaChoice of(const Config& config);
  Config config() const;

  const WgmmaTile& shape() const { return kWgmmaTiles[tile]; }
  bool splits() const { return cluster.k > 1 || shape().groups_k > 1; }
};

struct WgmmaPlan {
  SharedLayout shared;
  cuda::Raster raster;
  int stages;
  int depth_stages, zero_stages;
  int clusters;
};

// Empty if the choice can run the problem at any M.
std::string why_unusable(const WgmmaChoice& choice, const Problem& problem,
                         const DeviceInfo& device);

WgmmaPlan plan_of(const WgmmaChoice& choice, const Problem& problem, const DeviceInfo& device);

}  // namespace paddle_tune::fp8int4
