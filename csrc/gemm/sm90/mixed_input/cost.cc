#include "gemm/sm90/mixed_input/cost.h"

#include <cmath>

#include "cuda/planning.h"

namespace paddle_tune::fp8int4 {
namespace {

constexpr double kClocksPerUs = 1700;  // Under a GEMM's load.
constexpr double kL2BytesPerUs = 7.5e6;

// The clocks that one wgmma of 64 channels by 32 values of K adds to a main loop. It holds the
// tensor cores for half a clock a token. It also takes part of the register file's time, and
// decoding and promotion must fit in the rest or add to it.
double step_clocks(const WgmmaTile& tile, const Problem& problem, double warpgroups) {
  const double sums = tile.tokens / 2.0;
  const double decode = 18, product = 18 + 0.28 * tile.tokens;
  double promotion = (tile.holds_two_sets_of_sums() ? 0.8 : 5) * sums * 32 /
                     promotion_depth(problem, DType::kBFloat16);
  if (problem.groupsize) promotion = (1.3 * sums + 16) * 32 / problem.groupsize;
  if (problem.zero_points && tile.is_narrow()) promotion += product + promotion;
  const double exposed_latency = 40 / (warpgroups * warpgroups);
  return std::max(1.03 * sums, product + decode + promotion + exposed_latency);
}

bool is_worth_costing(const WgmmaChoice& choice, const Problem& problem, const DeviceInfo& device) {
  const WgmmaTile& tile = choice.shape();
  const cuda::ClusterShape& cluster = choice.cluster;
  const int64_t tiles_m = ceil_div(problem.m, tile.tokens);
  const int64_t tiles_n = ceil_div(problem.n, tile.channels());
  const int64_t blocks = tiles_m * tiles_n * cluster.k;
  if (tile.tokens > 8 && tile.tokens >= 2 * problem.m) return false;
  if (tile.is_narrow() && (tiles_m > tile.tokens / 4 || cluster.n * cluster.m > 1)) return false;
  if (cluster.k > 1 && blocks > 3.5 * device.processors) return false;
  if (choice.resident < tile.resident && blocks > choice.resident * device.processors) return false;
  return cluster.n <= tiles_n && cluster.m <= tiles_m &&
         why_unusable(choice, problem, device).empty();
}

}  // namespace

Cost wgmma_cost(const WgmmaChoice& choice, const Problem& problem, const DeviceInfo& device) {
  const WgmmaTile& tile = choice.shape();
  const cuda::ClusterShape& cluster = choice.cluster;
  const WgmmaPlan plan = plan_of(choice, problem, device);
  const double blocks = 1.0 * plan.raster.tiles_m * plan.raster.tiles_n * cluster.blocks();
  // Small blocks fill the gaps that clusters leave.
  const int processors =
      cuda::processors_for_clusters(device, choice.resident > 1 ? 1 : cluster.blocks());
  const double rounds = std::ceil(blocks / processors);
  const double together = std::min<double>(rounds, choice.resident);
  const int zeros = zero_stages(choice, problem, DType::kFloat16);
  const double stages = round_up(ceil_div(plan.depth_stages, cluster.k), tile.groups_k) +
                        1.5 * ceil_div(zeros, cluster.k);
  const double depth = stages * tile.stage_depth();
  const double tokens = std::min<double>(tile.tokens, problem.m);

  Cost cost;
  cost.compute = rounds * depth / 32 * tile.channels() / 64 *
                 step_clocks(tile, problem, together * tile.groups_n * tile.groups_k) /
                 kClocksPerUs;
  cost.memory = memory_us(problem, device);
  // Multicast saves the reads from L2, but not their way into each multiprocessor.
  const auto shared_by = [](int sharers) { return 0.5 + 0.5 / sharers; };
  cost.cache = blocks * depth / kL2BytesPerUs *
               (tile.channels() / 2.0 * shared_by(cluster.m) + tokens * shared_by(cluster.n));
  const double way_out = tile.channels() * tile.tokens * (choice.splits() ? 1e-4 : 5e-5);
  const double further_tile = tile.persists() && cluster.k == 1 ? 0.6 * way_out : 1.5 + way_out;
  cost.overhead = 2 + way_out + (rounds / together - 1) * further_tile + 0.3 * choice.splits() +
                  0.08 * cluster.blocks();
  // With room to spare, the next kernel's start hides behind this one.
  if (rounds < choice.resident) cost.overhead -= 0.8;
  cost.overhead += 0.15 * tile.groups_k;
  if (zeros) cost.overhead += 2 + 1e6 * problem.m * problem.k / device.memory_bytes_per_second;
  return cost;
}

std::vector<Config> wgmma_candidates(const Problem& problem, const DeviceInfo& device,
                                     bool (*is_offered)(const WgmmaChoice&)) {
  constexpr cuda::ClusterShape kClusters[] = {{1, 1, 1}, {2, 1, 1}, {1, 2, 1}, {1, 1, 2}, {2, 1, 2},
                                              {1, 1, 3}, {1, 1, 4}, {1, 1, 6}, {1, 1, 8}};
  std::vector<std::pair<double, WgmmaChoice>> costed;
  for (int tile = 0; tile < kWgmmaTileCount; ++tile) {
    for (const cuda::ClusterShape& cluster : kClusters) {
      for (int resident = kWgmmaTiles[tile].resident; resident >= 1; --resident) {
        const WgmmaChoice choice{tile, cluster, resident};
        if (is_offered && !is_offered(choice)) continue;
        if (!is_worth_costing(choice, problem, device)) continue;
        costed.emplace_back(wgmma_cost(choice, problem, device).total(), choice);
      }
    }
  }
  return cuda::cheapest(std::move(costed), 1.6, 96);
}

}  // namespace paddle_tune::fp8int4
