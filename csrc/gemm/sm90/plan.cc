#include "gemm/sm90/plan.h"

#include "core/error.h"

namespace paddle_tune::gemm {

Launch Launch::of(const Config& config) {
  return {{config.get("cluster_n", 1), config.get("cluster_m", 1), config.get("split_k", 1)},
          config.get("resident", 1)};
}

void Launch::add_fields(Config& config) const {
  const std::pair<const char*, int> fields[] = {{"split_k", cluster.k},
                                                {"cluster_n", cluster.n},
                                                {"cluster_m", cluster.m},
                                                {"resident", resident}};
  for (const auto& [name, value] : fields) {
    if (value != 1) config.fields.emplace_back(name, value);
  }
}

std::string Launch::why_unlaunchable(int tile_tokens, int tile_resident, int64_t k_stages) const {
  constexpr int kLargestCluster = 8;
  if (cluster.n != 1 && cluster.n != 2 && cluster.n != 4) return "cluster_n must be 1, 2 or 4";
  if (cluster.m != 1 && cluster.m != 2) return "cluster_m must be 1 or 2";
  if (tile_tokens % (8 * cluster.n)) return "tile_m must be a multiple of 8 * cluster_n";
  if (cluster.k < 1 || cluster.k > kLargestCluster || cluster.size() > kLargestCluster) {
    return "split_k * cluster_n * cluster_m must be from 1 to 8";
  }
  if (cluster.k > k_stages) return concat("this K allows a split_k of at most ", k_stages);
  if (resident < 1 || resident > tile_resident) {
    return concat("resident must be from 1 to ", tile_resident, " for its tile");
  }
  return {};
}

int Launch::shared_room(const DeviceInfo& device) const {
  return std::min(device.shared_bytes_per_block,
                  device.shared_bytes_per_processor / resident - cuda::kReservedSharedBytes);
}

cuda::Raster Launch::raster(TileSize size, int64_t rows, int64_t n, int64_t x_row_bytes,
                            const DeviceInfo& device) const {
  return raster_of(rows, size.tokens * cluster.m, n, size.channels * cluster.n, x_row_bytes,
                   device);
}

int Launch::wave(const DeviceInfo& device) const {
  return processors_for_clusters(device, cluster.size()) / cluster.size() * resident;
}

KernelPlan Launch::plan(TileSize size, const Routing& routing, const cuda::Raster& raster,
                        int k_stages, int stages) const {
  return {{routing, raster, cluster, 0},
          cuda::Shares::of(k_stages, cluster.k),
          cuda::split_run(size.tokens, cluster.k),
          stages,
          {},
          false};
}

cuda::Prefetch Launch::prefetch(int tiles_n, int k_stages, int stage_weight_bytes,
                                const DeviceInfo& device) const {
  // The first row of tiles prefetches, at the pace of the memory bus. Large weights gain
  // nothing: their prefetches only slow the kernel that is still running.
  const int64_t ctas = int64_t{tiles_n} * cluster.n * cluster.k;
  const double step_bytes =
      1.0 * std::min<int64_t>(ctas, device.processors * resident) * stage_weight_bytes;
  return {ctas * k_stages / cluster.k * stage_weight_bytes <= device.l2_bytes / 4,
          static_cast<int>(step_bytes / device.memory_bytes_per_second * device.clock_hz)};
}

Fusion chosen_fusion(const Config& config, Fusion usual) {
  if (getenv("PT_FORCE")) usual = {true, true};     // DEV
  if (getenv("PT_APART")) usual.activates = false;  // DEV
  if (getenv("PT_SCATTER")) usual.gathers = false;  // DEV
  return {!config.get("activates_apart", !usual.activates),
          !config.get("scatters", !usual.gathers)};
}

int processors_for_clusters(const DeviceInfo& device, int cluster_size) {
  // A card with 132 runs 66 clusters of 2, but only about 39 of 3, 28 of 4 or 18 of 6.
  const int usable = device.processors - (cluster_size > 2 ? 3 * cluster_size + 6 : 0);
  return std::max(usable / cluster_size, 1) * cluster_size;
}

}  // namespace paddle_tune::gemm
