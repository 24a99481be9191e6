// A config of the Hopper kernel, and all that it implies for a problem on a card.
#pragma once

#include <string>

#include "gemm/sm90/mixed_input/params.h"
#include "gemm/sm90/mixed_input/tiles.h"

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
  int depth_stages;
  int clusters;
};

// The values of K that wgmma may sum between promotions. Its truncation hurts most when all
// products have one sign: the error is then about 7e-4 at 256, 2.5e-3 at 512 and 8e-3 at 1024. On
// zero-mean data it is about 1e-3 even at 8192.
constexpr int promotion_depth(const Problem& problem, DType out_dtype) {
  return problem.fast_accum ? 8192 : out_dtype == DType::kFloat16 ? 256 : 384;
}

// Empty if the choice can run the problem at any M.
std::string why_unusable(const WgmmaChoice& choice, const Problem& problem,
                         const DeviceInfo& device);
// Likewise, and if the config has no other fields.
std::string why_config_unusable(const Config& config, const Problem& problem,
                                const DeviceInfo& device);

// The stages that follow those of K, to add zero points of this dtype.
int zero_stages(const WgmmaChoice& choice, const Problem& problem, DType zero_points);

WgmmaPlan plan_of(const WgmmaChoice& choice, const Problem& problem, const DeviceInfo& device);

}  // namespace paddle_tune::fp8int4
