// Host rules that the kernel families share. None needs a GPU, so configs can be listed, checked
// and ranked for a card that is only described.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <string>
#include <vector>

#include "core/config.h"
#include "core/device.h"
#include "cuda/tiling.h"

namespace paddle_tune::cuda {

// The fields cluster_n, cluster_m, split_k and resident; each is 1 when absent.
ClusterShape cluster_of(const Config& config);
void add_launch_fields(Config& config, ClusterShape cluster, int resident);

// Empty if a tile with these limits can be launched so.
std::string why_unlaunchable(ClusterShape cluster, int resident, int tile_tokens, int tile_resident,
                             int64_t depth_stages);

// Empty if the config has no field beyond these.
std::string why_unknown_field(const Config& config, std::initializer_list<std::string_view> known);

// The shared memory that a block may take if `resident` of them share a multiprocessor.
int shared_room(int resident, const DeviceInfo& device);

// The multiprocessors that clusters of this size can occupy. A cluster cannot span two of the
// card's groups of multiprocessors, so large ones leave some idle.
int processors_for_clusters(const DeviceInfo& device, int cluster_blocks);

// The tile rows in a band of the raster, given each one's rows of `row_bytes`.
int band_height(int tile_rows, int64_t row_bytes, const DeviceInfo& device);

Prefetch plan_prefetch(const Raster& raster, ClusterShape cluster, int depth_stages,
                       int stage_weight_bytes, int resident, const DeviceInfo& device);

// The configs of the cheapest choices: those within `factor` of the best, but at most `most`.
template <class Choice>
std::vector<Config> cheapest(std::vector<std::pair<double, Choice>> costed, double factor,
                             size_t most) {
  std::stable_sort(costed.begin(), costed.end(),
                   [](const auto& a, const auto& b) { return a.first < b.first; });
  std::vector<Config> configs;
  for (const auto& [us, choice] : costed) {
    if (configs.size() == most || us > factor * costed.front().first) break;
    configs.push_back(choice.config());
  }
  return configs;
}

}  // namespace paddle_tune::cuda
