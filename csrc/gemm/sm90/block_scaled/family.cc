// The block-scaled Hopper family: its configs, what they cost, and their launch.
#include <cmath>

#include "cuda/launch.h"
#include "gemm/sm90/block_scaled/tiles.h"

namespace paddle_tune::gemm::block_scaled {
namespace {

struct Choice : Launch {
  int tile = -1;  // Among kTiles.

  static Choice of(const Config& config) {
    const int channels = config.get("tile_n"), tokens = config.get("tile_m");
    const int swapped = config.get("tile_swapped"), boxes = config.get("tile_boxes");
    const Tile* const found = std::find_if(kTiles, kTiles + kTileCount, [&](const Tile& tile) {
      return tile.channels == channels && tile.tokens == tokens && tile.swapped == swapped &&
             tile.boxes == boxes;
    });
    return {Launch::of(config),
            found == kTiles + kTileCount ? -1 : static_cast<int>(found - kTiles)};
  }

  Config config() const {
    Config config{"wgmma", {{"tile_n", shape().channels}, {"tile_m", shape().tokens}}};
    config.fields.emplace_back(shape().swapped ? "tile_swapped" : "tile_boxes",
                               shape().swapped ? 1 : shape().boxes);
    add_fields(config);
    return config;
  }

  const Tile& shape() const { return kTiles[tile]; }
};

// Returns the number of stages that fit.
int lay_out(const Choice& choice, const DeviceInfo& device, SharedLayout& shared) {
  const Tile& tile = choice.shape();
  int result_bytes = tile.warpgroups() * tile.boxes * 64 * tile.segment() * 2;
  if (choice.cluster.k > 1) {
    result_bytes = cuda::split_k_bytes(tile.channels, tile.tokens, choice.cluster.k, 1);
  }
  const int room = choice.shared_room(device) - result_bytes - kBarrierAndQueueBytes;
  const int stages = std::min(room / (tile.stage_bytes() + tile.scale_bytes()), kMostUsefulStages);
  shared.results = stages * tile.stage_bytes();
  shared.scales = shared.results + result_bytes;
  shared.barriers = shared.scales + stages * tile.scale_bytes();
  shared.total = shared.barriers + kBarrierAndQueueBytes;
  return stages;
}

std::string why_choice_unusable(const Choice& choice, const Problem& problem,
                                const DeviceInfo& device) {
  if (choice.tile < 0)
    return "this build has no tile with its tile_n, tile_m, tile_swapped and tile_boxes";
  const Tile& tile = choice.shape();
  const cuda::ClusterShape& cluster = choice.cluster;
  const std::string reason =
      choice.why_unlaunchable(tile.tokens, tile.resident, ceil_div(problem.k, kBlock));
  if (!reason.empty()) return reason;
  if (tile.swapped && cluster.n * cluster.m > 1)
    return "a swapped tile takes no cluster_n or cluster_m";
  if (cluster.k > 1 && (!tile.swapped || problem.layout != Layout::kDense)) {
    return "split_k needs a swapped tile and the dense layout";
  }
  if (problem.layout == Layout::kContiguous && tile.tokens != kBlock) {
    return "the contiguous layout needs tile_m=128";
  }
  SharedLayout shared;
  if (lay_out(choice, device, shared) < 3) return "it needs more shared memory than the card has";
  return {};
}

// The fused tile, in what suits it of the choice's cluster. Gathered rows cannot be multicast.
Choice fused(const Choice& choice, const Problem& problem, Fusion fusion) {
  const auto [tokens, channels] = kTiles[kFusedTile].size();
  const bool fills_cluster =
      choice.shape().channels == channels || ceil_div(problem.n, channels) % choice.cluster.n == 0;
  const int along_n = fills_cluster && !fusion.gathers ? choice.cluster.n : 1;
  const int along_m = choice.shape().tokens >= tokens ? choice.cluster.m : 1;
  return {{{along_n, along_m, 1}, 1}, kFusedTile};
}

// As if every expert that has rows had equally many.
Cost cost_of(const Choice& choice, const Problem& problem, const DeviceInfo& device,
             bool activates = false) {
  const Tile& tile = choice.shape();
  const cuda::ClusterShape& cluster = choice.cluster;
  const ExpectedRows expected = ExpectedRows::of(problem.layout, problem.m, problem.experts);
  const int64_t rows = std::llround(expected.each);
  const cuda::Raster raster = choice.raster(tile.size(), rows, problem.n, problem.k, device);
  const double ctas = expected.experts * raster.tiles_m * raster.tiles_n * cluster.size();
  const double parts =
      tile.has_halves() && !activates && problem.layout != Layout::kContiguous ? 2 : 1;
  const double waves =
      std::ceil(parts * ctas / processors_for_clusters(device, cluster.size())) / parts;
  const double stages = ceil_div(ceil_div(problem.k, kBlock), cluster.k);
  int tokens = tile.swapped ? kFewestTokens : 64;
  while (tokens < std::min<int64_t>(tile.tokens, rows)) tokens += tile.swapped ? tokens : 64;

  // Narrow products are bound by shared memory, and a lone warpgroup idles while it promotes.
  const int columns = tile.swapped ? tokens : tile.channels;
  const int products = tile.swapped ? tile.channels / 64 : tokens / 64;
  const double busy =
      products * std::max(2.0 * columns, 64.0 + columns) * (tile.swapped ? 1.25 : 1.1);
  const bool overlaps = choice.resident > 1 && waves > 1;
  const double stage_clocks = overlaps ? busy : std::max(busy, 150 + 2.7 * columns);
  constexpr double kClocksPerUs = 1600;
  Cost cost;
  cost.compute = waves * stages * stage_clocks / kClocksPerUs;
  cost.memory = expected.experts *
                (1.0 * problem.n * problem.k + rows * (problem.k + 2.0 * problem.n)) /
                device.memory_bytes_per_second * 1.1e6;
  cost.cache =
      ctas * stages * kBlock * (1.0 * tile.channels / cluster.m + 1.0 * tokens / cluster.n) / 7e6;
  cost.overhead = 2 + (cluster.k > 1 ? 0.6 : 0) +
                  (cost.compute > cost.memory ? waves : 1) * tile.channels * tokens *
                      (activates ? 4.5e-5 : 3e-5);
  return cost;
}

// The steps for which the fused tile should beat the choice and a launch of their own.
Fusion gainful_fusion(const Choice& choice, const Problem& problem, const DeviceInfo& device) {
  // With few rows the tiles that follow their count are much the faster, and a masked call may have
  // far fewer than its hint.
  constexpr double kFewestRows = 24;
  const auto [experts, rows] = ExpectedRows::of(problem.layout, problem.m, problem.experts);
  if (rows < kFewestRows || (choice.shape().swapped && problem.layout == Layout::kMasked))
    return {};
  const double us_a_row_byte = experts * rows / device.memory_bytes_per_second * 1.1e6;
  const double plain = cost_of(choice, problem, device).total();
  const Choice tile = fused(choice, problem, {});
  // The activation reads 16-bit gates and ups, and writes half as many bytes as values.
  constexpr double kLaunchMicroseconds = 2;
  const double activation = kLaunchMicroseconds + 2.5 * problem.n * us_a_row_byte;
  // The copying warps delay promotion and read L2 less well than TMA. Most rows of x are repeats.
  constexpr double kSlowdown = 1.1, kRepeats = 0.8;
  Cost gathering = cost_of(tile, problem, device);
  const double scattering =
      std::min(plain, gathering.total()) + kRepeats * problem.k * us_a_row_byte;
  gathering.compute *= kSlowdown;
  gathering.cache *= kSlowdown;
  const bool gathers = gathering.total() < scattering;
  // While smaller tiles hold each expert's rows, they fill their last wave better, which is worth
  // more than the activation alone.
  constexpr double kFewestRowsWithoutGathering = 48;
  if (!gathers && rows < kFewestRowsWithoutGathering) return {};
  return {cost_of(tile, problem, device, true).total() < plain + activation, gathers};
}

class WgmmaFamily : public Family {
 public:
  std::string_view kernel() const override { return "wgmma"; }
  bool runs_on(const DeviceInfo& device) const override { return device.compute_capability == 90; }

  std::vector<Config> candidates(const Problem& problem, const DeviceInfo& device) const override {
    constexpr cuda::ClusterShape kClusters[] = {{1, 1, 1}, {2, 1, 1}, {1, 2, 1},
                                                {2, 2, 1}, {1, 1, 2}, {1, 1, 3},
                                                {1, 1, 4}, {1, 1, 6}, {1, 1, 8}};
    // Servers give the masked layout a hint of 128 whatever the real counts, so up to there only
    // tiles that follow the counts will do.
    const bool must_adapt = problem.layout == Layout::kMasked && problem.m <= kBlock;
    const int64_t rows =
        std::llround(ExpectedRows::of(problem.layout, problem.m, problem.experts).each);
    std::vector<std::pair<double, Choice>> costed;
    for (int index = 0; index < kTileCount; ++index) {
      const Tile& tile = kTiles[index];
      if (must_adapt && !tile.swapped) continue;
      const int64_t tiles = ceil_div(rows, tile.tokens) * ceil_div(problem.n, tile.channels);
      for (const cuda::ClusterShape& cluster : kClusters) {
        if (cluster.k > 1 && tiles * cluster.k > 2 * device.processors) continue;
        if (cluster.m > ceil_div(rows, tile.tokens)) continue;
        for (int resident = 1; resident <= tile.resident; ++resident) {
          const Choice choice{{cluster, resident}, index};
          if (!why_choice_unusable(choice, problem, device).empty()) continue;
          costed.emplace_back(cost_of(choice, problem, device).total(), choice);
        }
      }
    }
    return cheapest(std::move(costed), 1.7, 64);
  }

  std::string why_unusable(const Config& config, const Problem& problem,
                           const DeviceInfo& device) const override {
    const std::string unknown = why_unknown_field(
        config, {"tile_n", "tile_m", "tile_swapped", "tile_boxes", "split_k", "cluster_n",
                 "cluster_m", "resident", "scatters", "activates_apart"});
    return unknown.empty() ? why_choice_unusable(Choice::of(config), problem, device) : unknown;
  }

  Cost cost(const Config& config, const Problem& problem, const DeviceInfo& device) const override {
    return cost_of(Choice::of(config), problem, device);
  }

  void launch(const Config& config, const Args& args, const DeviceInfo& device,
              Stream stream) const override {
    const Problem& problem = args.problem;
    const Fusion fusion{args.activation.has_value(), args.sources != nullptr};
    const Choice choice =
        fusion.any() ? fused(Choice::of(config), problem, fusion) : Choice::of(config);
    const Tile& tile = choice.shape();
    const bool has_halves = tile.has_halves() && !fusion.activates;
    const int64_t out_columns = fusion.activates ? problem.n / 4 : problem.n;  // Of 16 bits.
    const int matrices = problem.layout == Layout::kMasked ? problem.experts : 1;
    const Routing routing{problem.layout,         problem.experts,     static_cast<int>(args.rows),
                          args.routing,           args.routing_stride, args.offsets_start_with_zero,
                          args.zeroes_unused_rows};
    const int k_stages = ceil_div(problem.k, kBlock);
    Params p = {};
    const int stages = lay_out(choice, device, p.shared);
    static_cast<KernelPlan&>(p) = choice.plan(
        tile.size(), routing, choice.raster(tile.size(), args.rows, problem.n, problem.k, device),
        k_stages, stages);
    const cuda::Matrices x{args.lhs, 1, problem.k, args.rows, matrices};
    if (tile.swapped) {
      for (int level = 0; kFewestTokens << level <= tile.tokens; ++level) {
        p.x[level] = cuda::make_tensor_map(x, kBlock, kFewestTokens << level, true);
      }
    } else {
      if (!fusion.gathers)
        p.x[0] = cuda::make_tensor_map(x, kBlock, tile.tokens / choice.cluster.n, true);
      const cuda::Matrices out{args.out, 2, out_columns, args.rows, matrices};
      p.out = problem.layout == Layout::kOffsets
                  ? cuda::make_clipping_map(out, tile.tokens, tile.segment(), 64)
                  : cuda::make_tensor_map(out, tile.segment(), 64, true);
    }
    const cuda::Matrices weights{args.rhs, 1, problem.k, problem.n, problem.experts};
    const int slice_channels = fusion.activates ? kBlock : tile.channels / choice.cluster.m;
    p.weight = cuda::make_tensor_map(weights, kBlock, slice_channels, true);
    if (has_halves) {
      p.half_weight = cuda::make_tensor_map(weights, kBlock, slice_channels / 2, true);
    }
    p.args = args;
    p.activation = args.activation.value_or(Activation{});
    const auto [experts, rows] = ExpectedRows::of(problem.layout, problem.m, problem.experts);
    p.prefetch = choice.prefetch(p.raster.tiles_n * std::llround(experts), k_stages,
                                 tile.channels * kBlock, device);
    p.weights_read_once = rows <= tile.tokens * choice.cluster.m;
    p.out_outgrows_l2 = 2 * experts * rows * out_columns > device.l2_bytes / 2;

    const int ctas = p.cluster.size();
    const int64_t tile_rows = problem.layout == Layout::kOffsets
                                  ? std::min<int64_t>(args.rows, p.raster.tiles_m + problem.experts)
                                  : p.raster.tiles_m * matrices;
    const int64_t most = tile_rows * p.raster.tiles_n * (has_halves ? 2 : 1);
    p.clusters = p.cluster.k > 1 ? most : std::min<int64_t>(most, choice.wave(device));
    const void* const kernel = fusion.any() ? fused_kernel_for(fusion, problem.layout)
                                            : kernel_for(choice.tile, problem.layout);
    cuda::launch_kernel(kernel, &p,
                        {int64_t{p.clusters} * ctas, tile.threads(), p.shared.total, ctas}, device,
                        stream);
  }
};

}  // namespace

const Family& wgmma_family() {
  static const WgmmaFamily family;
  return family;
}

Fusion wgmma_fusion(const Config& config, const Problem& problem, Fusion wanted,
                    const Activation& activation, const DeviceInfo& device) {
  const Choice choice = Choice::of(config);
  if (!why_choice_unusable(fused(choice, problem, {}), problem, device).empty()) return {};
  const Fusion chosen = chosen_fusion(config, gainful_fusion(choice, problem, device));
  return {wanted.activates && chosen.activates && activation.gate != Gate::kGelu &&
              problem.layout != Layout::kContiguous && problem.n % (2 * kBlock) == 0,
          wanted.gathers && chosen.gathers && problem.layout == Layout::kOffsets &&
              problem.k % kBlock == 0};
}

}  // namespace paddle_tune::gemm::block_scaled
