// The portable family: its configs, what they cost, and their launch.
#include <cmath>

#include "core/error.h"
#include "cuda/launch.h"
#include "gemm/formats/int4.h"
#include "gemm/gpu/planning.h"
#include "gemm/sm89/tiles.h"

namespace paddle_tune::gemm::mixed_input {
namespace {

struct MmaChoice {
  int tile = -1;  // In kMmaTiles.

  static MmaChoice of(const Config& config) {
    const int channels = config.get("tile_n"), tokens = config.get("tile_m");
    for (int i = 0; i < kMmaTileCount; ++i) {
      if (kMmaTiles[i].channels() == channels && kMmaTiles[i].tokens() == tokens) return {i};
    }
    return {};
  }

  Config config() const {
    return {"mma", {{"tile_n", shape().channels()}, {"tile_m", shape().tokens()}}};
  }

  const MmaTile& shape() const { return kMmaTiles[tile]; }

  int stage_bytes(const Problem& problem) const {
    return shape().stage_bytes(problem.groupsize, problem.zero_points);
  }
  bool fits(const Problem& problem, const DeviceInfo& device) const {
    return kMmaStages * stage_bytes(problem) <= device.shared_bytes_per_block;
  }
};

Cost cost_of(const MmaChoice& choice, const Problem& problem, const DeviceInfo& device) {
  const MmaTile& tile = choice.shape();
  const auto [experts, rows] = problem.expected_rows();
  const double ctas =
      experts * std::ceil(rows / tile.tokens()) * ceil_div(problem.n, tile.channels());
  const double waves = std::ceil(ctas / device.processors);
  const double clocks_per_us = device.clock_hz / 1e6;
  // About 1024 multiply-adds a clock, and a decode that costs as much as 16 more tokens.
  const double cta_clocks =
      1.0 * problem.k * tile.channels() * (tile.tokens() + 16 * tile.warps_m) / 1024;
  Cost cost;
  // Later cards emulate fp8 mma, and zero points are a second product.
  const double passes = (device.compute_capability > 89 ? 2 : 1) * (problem.zero_points ? 1.7 : 1);
  cost.compute = waves * passes * cta_clocks / clocks_per_us;
  cost.memory = memory_us(problem, device);
  cost.cache = ctas * problem.k * (tile.channels() / 2.0 + std::min<double>(tile.tokens(), rows)) /
               (24.0 * device.processors * clocks_per_us);
  // Two stages are in flight, and each takes a trip to memory.
  cost.overhead = 3 + 0.3 * ceil_div(problem.k, tile.stage_k());
  if (problem.layout != RowLayout::kDense) {
    // A CTA takes experts' tiles one after another, and finds each in the routing first.
    constexpr double kResidentCtas = 3;
    cost.overhead += (cost.overhead - 1) * (waves - 1) / kResidentCtas;
  }
  return cost;
}

class MmaFamily : public Family {
 public:
  std::string_view kernel() const override { return "mma"; }
  bool runs_on(const DeviceInfo& device) const override { return device.compute_capability >= 89; }

  std::vector<Config> candidates(const Problem& problem, const DeviceInfo& device) const override {
    std::vector<std::pair<double, MmaChoice>> costed;
    for (int index = 0; index < kMmaTileCount; ++index) {
      const MmaChoice choice{index};
      if (choice.fits(problem, device)) {
        costed.emplace_back(cost_of(choice, problem, device).total(), choice);
      }
    }
    // Beside wgmma, only the best one has a chance.
    return cheapest(std::move(costed), 4, device.compute_capability == 90 ? 1 : kMmaTileCount);
  }

  std::string why_unusable(const Config& config, const Problem& problem,
                           const DeviceInfo& device) const override {
    const std::string unknown = why_unknown_field(config, {"tile_n", "tile_m"});
    if (!unknown.empty()) return unknown;
    const MmaChoice choice = MmaChoice::of(config);
    if (choice.tile < 0) return "this build has no tile with its tile_n and tile_m";
    return choice.fits(problem, device) ? "" : "it needs more shared memory than the card has";
  }

  Cost cost(const Config& config, const Problem& problem, const DeviceInfo& device) const override {
    return cost_of(MmaChoice::of(config), problem, device);
  }

  void launch(const Config& config, const Args& args, const DeviceInfo& device,
              Stream stream) const override {
    if (args.problem.format != Format::kInt4) fail("the portable kernel decodes only int4");
    const MmaChoice choice = MmaChoice::of(config);
    const MmaTile& tile = choice.shape();
    const Problem& problem = args.problem;
    const cuda::Raster raster =
        raster_of(problem.m, tile.tokens(), problem.n, tile.channels(), problem.k, device);
    // With experts the host cannot count the tiles, so a few waves of CTAs walk them.
    const int64_t ctas =
        problem.layout == RowLayout::kDense
            ? raster.count()
            : std::min<int64_t>(problem.x_rows() * raster.tiles_n, 8 * device.processors);
    const MmaParams p{
        {args.routing(), raster, {}, static_cast<int>(ctas)},
        args.output(kDecodedScale),
        static_cast<const char*>(args.x),
        static_cast<const char*>(args.weight),
        problem.groupsize ? static_cast<const char*>(args.scale) : nullptr,
        static_cast<const char*>(args.zero_points),
        static_cast<int>(problem.k),
        problem.groupsize ? static_cast<int>(ceil_div(problem.k, problem.groupsize)) : 0,
        choice.stage_bytes(problem)};
    cuda::launch_kernel(mma_kernel_for(choice.tile, problem.groupsize), &p,
                        {p.clusters, tile.threads(), kMmaStages * p.stage_bytes}, device, stream);
  }
};

}  // namespace

const Family& mma_family() {
  static const MmaFamily family;
  return family;
}

}  // namespace paddle_tune::gemm::mixed_input
