#include "gemm/sm90/mixed_input/launch.h"

#include "cuda/launch.h"
#include "cuda/planning.h"
#include "gemm/sm90/mixed_input/group_sums.h"

namespace paddle_tune::fp8int4 {
namespace {

void make_tensor_maps(const WgmmaChoice& choice, const Args& args, WgmmaParams& p) {
  const WgmmaTile& tile = choice.shape();
  const Problem& problem = args.problem;
  const int slice_tokens = tile.tokens / choice.cluster.n;
  // TMA is slow to fill rows that x lacks. Left alone, they only reach sums that are not stored.
  const int rows = choice.cluster.n > 1 ? slice_tokens : std::min<int64_t>(tile.tokens, problem.m);
  p.x = cuda::make_tensor_map({args.x, 1, problem.k, problem.m}, 128, rows, true);
  p.x_bytes = rows * choice.cluster.n * tile.stage_depth();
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

}  // namespace

WgmmaParams params_of(const WgmmaChoice& choice, const Args& args, const DeviceInfo& device) {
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
  return p;
}

void launch_wgmma(const void* kernel, const WgmmaChoice& choice, const WgmmaParams& p,
                  const DeviceInfo& device, Stream stream) {
  const int64_t blocks = int64_t{p.clusters} * choice.cluster.blocks();
  cuda::launch_kernel(kernel, &p,
                      {blocks, choice.shape().threads(), p.shared.total, choice.cluster.blocks()},
                      device, stream);
}

}  // namespace paddle_tune::fp8int4
