// What both Hopper kernels plan alike: a config's launch fields, and the grid that they give.
#pragma once

#include "gemm/fusion.h"
#include "gemm/gpu/planning.h"
#include "gemm/scheduler/work.h"

namespace paddle_tune::gemm {

constexpr int kMostUsefulStages = 16;  // More only delay the next kernel's start.

// The work queue follows the pipeline's barriers: see work_queue.cuh.
constexpr int kQueuedWork = 4, kWorkSlotBytes = 32;
constexpr int kBarrierAndQueueBytes = cuda::kAllBarrierBytes + kQueuedWork * kWorkSlotBytes;

// The start of each Hopper kernel's one parameter.
struct KernelPlan : TileSpace {
  cuda::Shares k_stages;  // K, in stages, for each part of a split.
  int split_run;
  int stages;  // Of the ring.
  cuda::Prefetch prefetch;
  bool weights_read_once;
};

struct TileSize {
  int tokens, channels;
};

// How a config launches its tile.
struct Launch {
  cuda::ClusterShape cluster;
  int resident = 1;  // The CTAs that share a multiprocessor's shared memory.

  // From the fields cluster_n, cluster_m, split_k and resident; each is 1 when absent.
  static Launch of(const Config& config);
  void add_fields(Config& config) const;

  // Empty if a tile with these limits can be launched so.
  std::string why_unlaunchable(int tile_tokens, int tile_resident, int64_t k_stages) const;

  int shared_room(const DeviceInfo& device) const;
  cuda::Raster raster(TileSize size, int64_t rows, int64_t n, int64_t x_row_bytes,
                      const DeviceInfo& device) const;
  // The clusters that run at once.
  int wave(const DeviceInfo& device) const;

  // All but `clusters`, `prefetch` and `weights_read_once`, which each kernel has rules for.
  KernelPlan plan(TileSize size, const Routing& routing, const cuda::Raster& raster, int k_stages,
                  int stages) const;
  // `tiles_n` counts the columns of cluster tiles, over all experts.
  cuda::Prefetch prefetch(int tiles_n, int k_stages, int stage_weight_bytes,
                          const DeviceInfo& device) const;
};

// From a config's fields activates_apart and scatters, and where one is absent from `usual`.
Fusion chosen_fusion(const Config& config, Fusion usual);

// The multiprocessors that clusters of this size can occupy. A cluster cannot span two GPCs, so
// large ones leave some idle.
int processors_for_clusters(const DeviceInfo& device, int cluster_size);

}  // namespace paddle_tune::gemm
