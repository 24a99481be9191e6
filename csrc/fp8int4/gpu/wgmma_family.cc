// The Hopper family: from a config and checked arguments to the launch.
#include <algorithm>

#include "cuda/launch.h"
#include "cuda/planning.h"
#include "fp8int4/gpu/group_sums.h"
#include "fp8int4/gpu/wgmma_cost.h"

namespace paddle_tune::fp8int4 {
namespace {

constexpr int64_t kMostWorkspaceBytes = 64 << 20;

// For the widest dtype, so that the workspace follows from the problem alone.
int64_t workspace_row_bytes(const Problem& problem) {
  return group_sums_row_bytes(problem.k, problem.groupsize, DType::kFloat32);
}

// The tokens that one launch takes when their group sums must fit in the workspace.
int64_t tokens_per_launch(const Problem& problem) {
  const int64_t fitting = kMostWorkspaceBytes / workspace_row_bytes(problem);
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
  p.zero_points = group_map(
      args.zero_points, tile.is_narrow() ? stage_groups : groups_per_zero_stage(args.scale_dtype));
  if (tile.is_narrow()) return;
  p.group_sums = cuda::make_tensor_map(
      {args.workspace, 1, group_sums_row_bytes(problem.k, problem.groupsize, args.scale_dtype),
       problem.m},
      128, slice_tokens, true);
}

void launch_gemm(const WgmmaChoice& choice, const Args& args, const DeviceInfo& device,
                 Stream stream) {
  const WgmmaTile& tile = choice.shape();
  const WgmmaPlan plan = plan_of(choice, args.problem, device);
  WgmmaParams p = {};
  make_tensor_maps(choice, args, p);
  p.output = output_of(args);
  p.shared = plan.shared;
  p.raster = plan.raster;
  p.cluster = choice.cluster;
  p.split_run = cuda::split_run(tile.tokens, choice.cluster.k);
  p.clusters = plan.clusters;
  p.stages = plan.stages;
  p.depth_stages = cuda::Shares::of(plan.depth_stages, choice.cluster.k);
  p.zero_stages =
      cuda::Shares::of(zero_stages(choice, args.problem, args.scale_dtype), choice.cluster.k);
  p.stages_per_promotion = promotion_depth(args.problem, args.out_dtype) / tile.stage_depth();

  p.prefetch = cuda::plan_prefetch(plan.raster, choice.cluster, plan.depth_stages,
                                   tile.weight_bytes(), choice.resident, device);
  p.weights_read_once = plan.raster.tiles_m == 1;
  const int64_t blocks = int64_t{plan.clusters} * choice.cluster.blocks();
  cuda::launch_kernel(kernel_of(choice, args.problem), &p,
                      {blocks, tile.threads(), plan.shared.total, choice.cluster.blocks()}, device,
                      stream);
}

class WgmmaFamily : public Family {
 public:
  std::string_view kernel() const override { return "wgmma"; }
  bool runs_on(const DeviceInfo& device) const override { return device.compute_capability == 90; }

  std::vector<Config> candidates(const Problem& problem, const DeviceInfo& device) const override {
    return wgmma_candidates(problem, device);
  }

  std::string why_unusable(const Config& config, const Problem& problem,
                           const DeviceInfo& device) const override {
    const std::string unknown =
        cuda::why_unknown_field(config, {"tile_n", "tile_m", "groups_n", "groups_k", "split_k",
                                         "cluster_n", "cluster_m", "resident"});
    return unknown.empty() ? fp8int4::why_unusable(WgmmaChoice::of(config), problem, device)
                           : unknown;
  }

  Cost cost(const Config& config, const Problem& problem, const DeviceInfo& device) const override {
    return wgmma_cost(WgmmaChoice::of(config), problem, device);
  }

  size_t workspace_bytes(const Config& config, const Problem& problem) const override {
    if (!needs_group_sums(WgmmaChoice::of(config), problem)) return 0;
    return tokens_per_launch(problem) * workspace_row_bytes(problem);
  }

  void launch(const Config& config, const Args& args, const DeviceInfo& device,
              Stream stream) const override {
    const WgmmaChoice choice = WgmmaChoice::of(config);
    const Problem& whole = args.problem;
    if (!needs_group_sums(choice, whole)) return launch_gemm(choice, args, device, stream);
    const int64_t step = tokens_per_launch(whole);
    for (int64_t token = 0; token < whole.m; token += step) {
      Args part = args;
      part.problem.m = std::min(step, whole.m - token);
      part.x = static_cast<const char*>(args.x) + token * whole.k;
      part.out = static_cast<char*>(args.out) + token * whole.n * size_of(args.out_dtype);
      if (args.x_scale) part.x_scale += token;
      launch_group_sums(part, device, stream);
      launch_gemm(choice, part, device, stream);
    }
  }
};

}  // namespace

const Family& wgmma_family() {
  static const WgmmaFamily family;
  return family;
}

}  // namespace paddle_tune::fp8int4
