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
       problem.x_rows()},
      128, tile.tokens / choice.cluster.n, true);
}

void map_decode_scales(const Tile& tile, const Instances& instances, const Args& args, Params& p) {
  const DecodeScales& scales = instances.decode_scales;
  const Problem& problem = args.problem;
  const int rows = ceil_div(tile.stage_values(), scales.k);
  const auto map = [&](const void* data, int bytes) {
    p.group_bytes += rows * tile.channels() * bytes;
    cuda::Matrices matrices{data, bytes, problem.n, ceil_div(problem.k, scales.k), problem.experts};
    if (instances.activates) matrices.parts = args.fusion.activates ? 2 : 1;
    return cuda::make_tensor_map(matrices, tile.channels(), rows, false);
  };
  p.group_shift = __builtin_ctz(scales.k);
  p.scale = map(args.decode_scales, scales.bytes);
  if (scales.zero_point_bytes) p.zero_points = map(args.zero_points, scales.zero_point_bytes);
}

Promotion promotion_of(const Tile& tile, const Args& args) {
  const int stages = promotion_k(args.problem, args.out_dtype) / tile.stage_k();
  // A restart's first run is half as long as the others.
  return {stages, std::max((restart_k(args.out_dtype) / (stages * tile.stage_k()) + 1) / 2, 1)};
}

void plan_fixed_tiles(const Choice& choice, const Args& args, const DeviceInfo& device, Params& p) {
  const Tile& tile = choice.shape();
  const Problem& problem = args.problem;
  const cuda::ClusterShape& cluster = choice.cluster;
  p.clusters = p.raster.count();
  if (tile.persists() && cluster.k == 1) p.clusters = std::min(p.clusters, choice.wave(device));
  p.prefetch =
      choice.prefetch(p.raster.tiles_n, choice.k_stages(problem), tile.weight_bytes(), device);
  p.weights_read_once = p.raster.tiles_m == 1;

  // TMA is slow to fill rows that x lacks. Left alone, they only reach sums that are not stored.
  const int rows =
      cluster.n > 1 ? tile.tokens / cluster.n : std::min<int64_t>(tile.tokens, problem.m);
  p.x = cuda::make_tensor_map({args.x, 1, problem.x_row_bytes(), problem.m}, 128, rows, true);
  p.x_bytes = rows * cluster.n * tile.stage_k();
  if (!choice.splits() && !tile.is_narrow() && !args.fusion.activates) {
    p.out = cuda::make_tensor_map({args.out, 2, problem.n, problem.m}, 64, tile.box_tokens(), true);
  }
}

void plan_adaptive_tiles(const Choice& choice, const Args& args, const DeviceInfo& device,
                         AdaptiveParams<kMostWidths>& p) {
  const Tile& tile = choice.shape();
  const Problem& problem = args.problem;
  const int64_t rows = problem.x_rows();
  const int64_t most_tile_rows =
      problem.layout == RowLayout::kDense
          ? p.raster.tiles_m
          : std::min<int64_t>(rows, problem.experts + rows / tile.tokens);
  p.clusters = std::min<int64_t>(most_tile_rows * p.raster.tiles_n, choice.wave(device));

  // Each CTA prefetches the start of its first tile, up to a quarter of L2 in all.
  const int64_t step_bytes = int64_t{p.clusters} * p.cluster.size() * tile.weight_bytes();
  p.prefetch_stages = device.l2_bytes / 4 / step_bytes;
  p.prefetch = choice.prefetch(p.clusters, 1, tile.weight_bytes(), device);
  const auto [experts, each] = problem.expected_rows();
  p.weights_read_once =
      problem.layout == RowLayout::kDense ? p.raster.tiles_m == 1 : each <= tile.tokens;
  p.out_outgrows_l2 = 2 * experts * each * problem.n > device.l2_bytes / 2;

  p.gathers = args.fusion.gathers;
  p.sorts = args.fusion.sorts;
  p.fused.choices = args.choices;
  p.fused.x = static_cast<const char*>(args.x);
  p.fused.x_row_bytes = problem.x_row_bytes();
  for (int width = tile.tokens; width > 0 && !p.gathers;
       width = narrower_width(tile.widths(), width)) {
    p.x_by_width[covering_width(tile.widths(), width).index] = cuda::make_tensor_map(
        {args.x, 1, problem.x_row_bytes(), rows}, 128, width / choice.cluster.n, true);
  }
  if (!tile.is_narrow() && !args.fusion.activates) {
    p.out = cuda::make_clipping_map({args.out, 2, problem.n, rows}, tile.tokens, 64, tile.tokens);
  }
}

}  // namespace

void launch(const Choice& choice, const Args& args, const DeviceInfo& device, Stream stream) {
  const Tile& tile = choice.shape();
  const Problem& problem = args.problem;
  const Instances& instances = instances_for(problem);
  const cuda::ClusterShape& cluster = choice.cluster;
  AdaptiveParams<kMostWidths> p = {};
  const int stages = lay_out(choice, problem, device, p.shared, p.fused.shared);
  p.fused.activation = args.activation;
  static_cast<KernelPlan&>(p) =
      choice.plan(tile.size(), args.routing(), choice.raster(problem, device),
                  choice.k_stages(problem), stages);
  if (tile.adaptive) {
    plan_adaptive_tiles(choice, args, device, p);
  } else {
    plan_fixed_tiles(choice, args, device, p);
  }
  p.two_to_the_16 = 1 << 16;
  p.output = args.output(instances.divisor);
  p.zero_stages = cuda::Shares::of(zero_stages(choice, problem, args.scale_dtype), cluster.k);
  if (instances.needs_promotion) p.promotion = promotion_of(tile, args);
  p.has_zero_points = problem.zero_points;
  p.weights_are_unsigned = args.weights_are_unsigned;
  p.weight = instances.weight_map(args, tile, cluster.m);
  if (problem.scales_group_sums()) map_scales(choice, args, p);
  if (instances.decode_scales.k) map_decode_scales(tile, instances, args, p);
  cuda::launch_kernel(
      choice.kernel->function, &p,
      {int64_t{p.clusters} * cluster.size(), tile.threads(), p.shared.total, cluster.size()},
      device, stream);
}

}  // namespace paddle_tune::gemm::mixed_input
