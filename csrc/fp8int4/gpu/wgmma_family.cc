// The Hopper family: which configs are worth timing, what they cost, and their launch.
#include <algorithm>
#include <cmath>

#include "cuda/launch.h"
#include "cuda/planning.h"
#include "fp8int4/gpu/group_sums.h"
#include "fp8int4/gpu/wgmma_plan.h"

namespace paddle_tune::fp8int4 {
namespace {

constexpr int64_t kMostWorkspaceBytes = 64 << 20;

// The tokens that one launch takes when their group sums must fit in the workspace.
int64_t tokens_per_launch(const Problem& problem) {
  const int64_t fitting = kMostWorkspaceBytes / group_sums_row_bytes(problem.k, problem.groupsize);
  return std::min(problem.m, std::max<int64_t>(fitting > 256 ? fitting / 256 * 256 : fitting, 1));
}

bool needs_group_sums(const WgmmaChoice& choice, const Problem& problem) {
  return problem.zero_points && !choice.shape().is_narrow();
}

const void* kernel_of(const WgmmaChoice& choice, const Problem& problem) {
  switch (problem.groupsize) {
    case 0:
      return wgmma_kernel_for<0>(choice.tile, false);
    case 32:
      return wgmma_kernel_for<32>(choice.tile, problem.zero_points);
    case 64:
      return wgmma_kernel_for<64>(choice.tile, problem.zero_points);
    default:
      return wgmma_kernel_for<128>(choice.tile, problem.zero_points);
  }
}

// The values of K that may be summed between promotions.
int64_t promotion_depth(const Args& args) {
  if (args.problem.fast_accum) return 8192;
  return args.out_dtype == DType::kFloat16 ? 256 : 384;
}

void make_tensor_maps(const WgmmaChoice& choice, const Args& args, WgmmaParams& p) {
  const WgmmaTile& tile = choice.shape();
  const Problem& problem = args.problem;
  const int slice_tokens = tile.tokens / choice.cluster.n;
  p.x = cuda::make_tensor_map({args.x, 1, problem.k, problem.m}, 128, slice_tokens, true);
  // A strip of 16 channels has 8 bytes for each value of K.
  p.weight =
      cuda::make_tensor_map({args.weight, 8, problem.k, problem.n / kAtomSize}, tile.stage_depth(),
                            tile.channels() / kAtomSize / choice.cluster.m, false);
  if (!choice.splits() && !tile.is_narrow()) {
    p.out = cuda::make_tensor_map({args.out, 2, problem.n, problem.m}, 64, tile.box_tokens(), true);
  }
  if (!problem.groupsize) return;
  const auto group_map = [&](const void* data, int groups) {
    return cuda::make_tensor_map(
        {data, size_of(args.scale_dtype), problem.n, ceil_div(problem.k, problem.groupsize)},
        tile.channels(), groups, false);
  };
  const int stage_groups = tile.stage_depth() / problem.groupsize;
  p.scale = group_map(args.scale, stage_groups);
  if (!problem.zero_points) return;
  p.zero_points =
      group_map(args.zero_points, tile.is_narrow() ? stage_groups : kGroupsPerZeroStage);
  if (tile.is_narrow()) return;
  p.group_sums = cuda::make_tensor_map(
      {args.workspace, 1, group_sums_row_bytes(problem.k, problem.groupsize), problem.m}, 128,
      slice_tokens, true);
}

void launch_gemm(const Config& config, const WgmmaChoice& choice, const Args& args,
                 const DeviceInfo& device, Stream stream) {
  const WgmmaTile& tile = choice.shape();
  WgmmaPlan plan = plan_of(choice, args.problem, device);
  WgmmaParams p = {};
  make_tensor_maps(choice, args, p);
  p.output = output_of(args);
  p.shared = plan.shared;
  p.raster = plan.raster;
  p.raster.band = config.get("band", p.raster.band);
  p.cluster = choice.cluster;
  p.clusters = plan.clusters;
  p.stages = plan.stages;
  p.depth_stages = cuda::Shares::of(plan.depth_stages, choice.cluster.k);
  p.zero_stages = cuda::Shares::of(plan.zero_stages, choice.cluster.k);
  p.stages_per_promotion = config.get("promote", promotion_depth(args)) / tile.stage_depth();

  p.prefetch = cuda::plan_prefetch(plan.raster, choice.cluster, tile.weight_bytes(),
                                   choice.resident, device);
  p.weights_read_once = plan.raster.tiles_m == 1;
  const int64_t blocks = int64_t{plan.clusters} * choice.cluster.blocks();
  cuda::launch_kernel(kernel_of(choice, args.problem), &p,
                      {blocks, tile.threads(), plan.shared.total, choice.cluster.blocks()}, device,
                      stream);
}

Cost cost_of(const WgmmaChoice& choice, const Problem& problem, const DeviceInfo& device) {
  const WgmmaTile& tile = choice.shape();
  const WgmmaPlan plan = plan_of(choice, problem, device);
  const double blocks = 1.0 * plan.raster.count() * choice.cluster.blocks();
  const double rounds =
      std::ceil(blocks / cuda::processors_for_clusters(device, choice.cluster.blocks()));
  const double depth = 1.0 * tile.stage_depth() * ceil_div(plan.depth_stages, choice.cluster.k);
  const double clocks_per_us = 1700;
  Cost cost;
  const double step = std::max(tile.tokens / 2.0, 22.0) * (1 + 8.0 / tile.tokens);
  cost.compute = rounds * depth / 32 * tile.channels() / 64 * step / clocks_per_us;
  cost.memory = (problem.n * problem.k / 2.0 + problem.m * (problem.k + 2.0 * problem.n)) /
                device.memory_bytes_per_second * 1.1e6;
  const double block_bytes = depth * (tile.channels() / 2.0 / choice.cluster.m +
                                      std::min<double>(tile.tokens, problem.m) / choice.cluster.n);
  cost.cache = blocks * block_bytes / 6e6;
  cost.overhead = 2 + rounds * tile.channels() * tile.tokens * (choice.splits() ? 8e-5 : 3e-5);
  return cost;
}

class WgmmaFamily : public Family {
 public:
  std::string_view kernel() const override { return "wgmma"; }
  bool runs_on(const DeviceInfo& device) const override { return device.compute_capability == 90; }

  std::vector<Config> candidates(const Problem& problem, const DeviceInfo& device) const override {
    std::vector<std::pair<double, WgmmaChoice>> ranked;
    for (int index = 0; index < kWgmmaTileCount; ++index) {
      const WgmmaTile& tile = kWgmmaTiles[index];
      const int64_t tiles_m = ceil_div(problem.m, tile.tokens);
      const int64_t tiles_n = ceil_div(problem.n, tile.channels());
      if (tile.tokens > 8 && tile.tokens >= 2 * problem.m) continue;
      if (tiles_m > (tile.tokens <= 16 ? 2 : tile.is_narrow() ? 8 : 1 << 30)) continue;
      for (const int split_k : {1, 2, 3, 4, 6, 8}) {
        if (split_k > 1 && tiles_m * tiles_n * split_k > 3.5 * device.processors) continue;
        for (const int cluster_n : {1, 2, 4}) {
          for (const int cluster_m : {1, 2}) {
            if (cluster_n > 1 && (problem.m <= 16 || tiles_n < cluster_n)) continue;
            if (cluster_m > tiles_m) continue;
            for (int resident = 1; resident <= tile.resident; ++resident) {
              const WgmmaChoice choice{index, {cluster_n, cluster_m, split_k}, resident};
              if (!fp8int4::why_unusable(choice, problem, device).empty()) continue;
              ranked.emplace_back(cost_of(choice, problem, device).total(), choice);
            }
          }
        }
      }
    }
    std::stable_sort(ranked.begin(), ranked.end(),
                     [](const auto& a, const auto& b) { return a.first < b.first; });
    std::vector<Config> configs;
    for (const auto& [us, choice] : ranked) {
      if (configs.size() < 200 && us < 1.6 * ranked[0].first) configs.push_back(choice.config());
    }
    return configs;
  }

  std::string why_unusable(const Config& config, const Problem& problem,
                           const DeviceInfo& device) const override {
    return fp8int4::why_unusable(WgmmaChoice::of(config), problem, device);
  }

  Cost cost(const Config& config, const Problem& problem, const DeviceInfo& device) const override {
    return cost_of(WgmmaChoice::of(config), problem, device);
  }

  size_t workspace_bytes(const Config& config, const Problem& problem) const override {
    if (!needs_group_sums(WgmmaChoice::of(config), problem)) return 0;
    return tokens_per_launch(problem) * group_sums_row_bytes(problem.k, problem.groupsize);
  }

  void launch(const Config& config, const Args& args, const DeviceInfo& device,
              Stream stream) const override {
    const WgmmaChoice choice = WgmmaChoice::of(config);
    const Problem& whole = args.problem;
    if (!needs_group_sums(choice, whole)) return launch_gemm(config, choice, args, device, stream);
    const int64_t step = tokens_per_launch(whole);
    for (int64_t token = 0; token < whole.m; token += step) {
      Args part = args;
      part.problem.m = std::min(step, whole.m - token);
      part.x = static_cast<const char*>(args.x) + token * whole.k;
      part.out = static_cast<char*>(args.out) + token * whole.n * size_of(args.out_dtype);
      if (args.x_scale) part.x_scale += token;
      launch_group_sums(part.x, part.problem.m, whole.k, whole.groupsize, args.workspace, device,
                        stream);
      launch_gemm(config, choice, part, device, stream);
    }
  }
};

}  // namespace

const Family& wgmma_family() {
  static const WgmmaFamily family;
  return family;
}

}  // namespace paddle_tune::fp8int4
