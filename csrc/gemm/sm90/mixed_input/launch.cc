// From a usable choice and checked arguments to the mixed-input kernel's launch.
#include "cuda/launch.h"

#include "gemm/sm90/mixed_input/group_sums.h"
#include "gemm/sm90/mixed_input/plan.h"

namespace paddle_tune::gemm::mixed_input {
namespace {

void map_scales(const Choice& choice, const Args& args, Params& p) {
  const Tile& tile = choice.shape();
  const Problem& problem = args.problem;
  const auto group_map = [&](const void* data, int groups) {
    return cuda::make_tensor_map({data, size_of(args.scale_dtype), problem.n,
                                  ceil_div(problem.k, problem.groupsize), p.routing.experts},
                                 tile.channels(), groups, false);
  };
  const int stage_groups = tile.stage_k() / problem.groupsize;
  p.scale = group_map(args.scale, stage_groups);
  if (!problem.zero_points) return;
  p.zero_points = group_map(
      args.zero_points, tile.is_narrow() ? stage_groups : groups_per_zero_stage(args.scale_dtype));
  if (tile.is_narrow()) return;
  p.group_sums = cuda::make_tensor_map(
      {args.workspace, 1, group_sums_row_bytes(problem.k, problem.groupsize, args.scale_dtype),
       problem.m},
      128, tile.tokens / choice.cluster.n, true);
}

Promotion promotion_of(const Tile& tile, const Args& args) {
  const int stages = promotion_k(args.problem, args.out_dtype) / tile.stage_k();
  // A restart's first run is half as long as the others.
  return {stages, std::max((restart_k(args.out_dtype) / (stages * tile.stage_k()) + 1) / 2, 1)};
}

}  // namespace

void launch(const Choice& choice, const Args& args, const DeviceInfo& device, Stream stream) {
  const Tile& tile = choice.shape();
  const Problem& problem = args.problem;
  const Instances& instances = instances_for(problem);
  const cuda::ClusterShape& cluster = choice.cluster;
  const Routing routing{RowLayout::kDense, 1, static_cast<int>(problem.m)};
  Params p = {};
  const int stages = lay_out(choice, problem, device, p.shared);
  static_cast<KernelPlan&>(p) = choice.plan(tile.size(), routing, choice.raster(problem, device),
                                            choice.k_stages(problem), stages);
  p.clusters = p.raster.count();
  if (tile.persists() && cluster.k == 1) p.clusters = std::min(p.clusters, choice.wave(device));
  p.prefetch =
      choice.prefetch(p.raster.tiles_n, choice.k_stages(problem), tile.weight_bytes(), device);
  p.weights_read_once = p.raster.tiles_m == 1;
  p.output = args.output(instances.divisor);
  p.zero_stages = cuda::Shares::of(zero_stages(choice, problem, args.scale_dtype), cluster.k);
  p.promotion = promotion_of(tile, args);
  p.weights_are_unsigned = args.weights_are_unsigned;

  // TMA is slow to fill rows that x lacks. Left alone, they only reach sums that are not stored.
  const int rows =
      cluster.n > 1 ? tile.tokens / cluster.n : std::min<int64_t>(tile.tokens, problem.m);
  p.x = cuda::make_tensor_map({args.x, 1, problem.x_row_bytes(), problem.m}, 128, rows, true);
  p.x_bytes = rows * cluster.n * tile.stage_k();
  p.weight = instances.weight_map(args, tile, cluster.m);
  if (problem.groupsize) map_scales(choice, args, p);
  if (!choice.splits() && !tile.is_narrow()) {
    p.out = cuda::make_tensor_map({args.out, 2, problem.n, problem.m}, 64, tile.box_tokens(), true);
  }
  cuda::launch_kernel(
      instances.kernel(choice.tile, problem.zero_points), &p,
      {int64_t{p.clusters} * cluster.size(), tile.threads(), p.shared.total, cluster.size()},
      device, stream);
}

}  // namespace paddle_tune::gemm::mixed_input
