#include "cuda/planning.h"

#include "core/error.h"

namespace paddle_tune::cuda {

ClusterShape cluster_of(const Config& config) {
  return {config.get("cluster_n", 1), config.get("cluster_m", 1), config.get("split_k", 1)};
}

void add_launch_fields(Config& config, ClusterShape cluster, int resident) {
  const std::pair<const char*, int> fields[] = {{"split_k", cluster.k},
                                                {"cluster_n", cluster.n},
                                                {"cluster_m", cluster.m},
                                                {"resident", resident}};
  for (const auto& [name, value] : fields) {
    if (value != 1) config.fields.emplace_back(name, value);
  }
}

std::string why_unlaunchable(ClusterShape cluster, int resident, int tile_tokens, int tile_resident,
                             int64_t depth_stages) {
  constexpr int kLargestCluster = 8;
  if (cluster.n != 1 && cluster.n != 2 && cluster.n != 4) return "cluster_n must be 1, 2 or 4";
  if (cluster.m != 1 && cluster.m != 2) return "cluster_m must be 1 or 2";
  if (tile_tokens % (8 * cluster.n)) return "tile_m must be a multiple of 8 * cluster_n";
  if (cluster.k < 1 || cluster.k > kLargestCluster || cluster.blocks() > kLargestCluster) {
    return "split_k * cluster_n * cluster_m must be from 1 to 8";
  }
  if (cluster.k > depth_stages) return concat("this K allows a split_k of at most ", depth_stages);
  if (resident < 1 || resident > tile_resident) {
    return concat("resident must be from 1 to ", tile_resident, " for its tile");
  }
  return {};
}

std::string why_unknown_field(const Config& config, std::initializer_list<std::string_view> known) {
  for (const auto& [name, value] : config.fields) {
    if (std::find(known.begin(), known.end(), name) == known.end()) {
      return concat("kernel=", config.kernel, " has no field ", name);
    }
  }
  return {};
}

int shared_room(int resident, const DeviceInfo& device) {
  return std::min(device.shared_bytes_per_block,
                  device.shared_bytes_per_processor / resident - kReservedSharedBytes);
}

int processors_for_clusters(const DeviceInfo& device, int cluster_blocks) {
  // A card with 132 runs 66 clusters of 2, but only about 39 of 3, 28 of 4 or 18 of 6.
  const int usable = device.processors - (cluster_blocks > 2 ? 3 * cluster_blocks + 6 : 0);
  return std::max(usable / cluster_blocks, 1) * cluster_blocks;
}

int band_height(int tile_rows, int64_t row_bytes, const DeviceInfo& device) {
  // A band stays in L2 while the weights stream past it. Where few rows would fit, a nearly square
  // wave of tiles reads the least.
  const int64_t rows = std::clamp<int64_t>(device.l2_bytes / 4 / row_bytes, 1536, 2048);
  return static_cast<int>(ceil_div(rows, tile_rows));
}

Prefetch plan_prefetch(const Raster& raster, ClusterShape cluster, int depth_stages,
                       int stage_weight_bytes, int resident, const DeviceInfo& device) {
  // The first row of tiles prefetches, at the pace of the memory bus. Large weights gain nothing:
  // their prefetches only slow the kernel that is still running.
  const int64_t blocks = int64_t{raster.tiles_n} * cluster.n * cluster.k;
  const double step_bytes =
      1.0 * std::min<int64_t>(blocks, device.processors * resident) * stage_weight_bytes;
  return {blocks * depth_stages / cluster.k * stage_weight_bytes <= device.l2_bytes / 4,
          static_cast<int>(step_bytes / device.memory_bytes_per_second * device.clock_hz)};
}

}  // namespace paddle_tune::cuda
