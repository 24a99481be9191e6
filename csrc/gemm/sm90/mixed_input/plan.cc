#include "gemm/sm90/mixed_input/plan.h"

#include <algorithm>
#include <climits>

#include "core/error.h"
#include "cuda/planning.h"
#include "gemm/sm90/mixed_input/group_sums.h"

namespace paddle_tune::fp8int4 {
namespace {

// More stages than this only delay the next kernel's start.
constexpr int kMostUsefulStages = 16;

int split_sum_bytes(const WgmmaChoice& choice) {
  const WgmmaTile& tile = choice.shape();
  return cuda::split_sum_bytes(tile.channels(), tile.tokens, choice.cluster.k, tile.groups_k);
}

// Returns the number of stages, which is too small if the tile does not fit. Scales get room for
// float32, so that a config suits every dtype.
int lay_out(const WgmmaChoice& choice, const Problem& problem, const DeviceInfo& device,
            SharedLayout& shared) {
  const WgmmaTile& tile = choice.shape();
  shared.scale_bytes =
      problem.groupsize ? tile.stage_depth() / problem.groupsize * tile.channels() * 4 : 0;
  const int scale_arrays = problem.zero_points && tile.is_narrow() ? 2 : 1;
  shared.stage_bytes =
      round_up(tile.x_bytes() + tile.weight_bytes() + scale_arrays * shared.scale_bytes,
               cuda::kTileAlignment);

  const bool reuses_stages = choice.splits() && !tile.is_narrow();
  int result_bytes = 0;
  if (choice.splits() && !reuses_stages) result_bytes = split_sum_bytes(choice);
  if (!choice.splits() && !tile.is_narrow())
    result_bytes = tile.groups_n * tile.box_buffers() * tile.box_tokens() * 128;
  const int vector_bytes = round_up(4 * (2 * tile.channels() + tile.groups_n * tile.tokens), 128);
  const int ones_bytes = scale_arrays == 2 ? kOnesBytes : 0;
  const int rest = result_bytes + vector_bytes + ones_bytes + cuda::kAllBarrierBytes;
  const int room = cuda::shared_room(choice.resident, device);

  int stages = std::min((room - rest) / shared.stage_bytes, kMostUsefulStages);
  stages -= stages % tile.groups_k;
  const int stages_end = stages * shared.stage_bytes;
  if (reuses_stages && stages_end < split_sum_bytes(choice)) return 0;
  shared.results = reuses_stages ? 0 : stages_end;
  shared.vectors = stages_end + result_bytes;
  shared.ones = shared.vectors + vector_bytes;
  shared.barriers = shared.ones + ones_bytes;
  shared.total = stages_end + rest;
  return stages;
}

}  // namespace

WgmmaChoice WgmmaChoice::of(const Config& config) {
  WgmmaChoice choice{-1, cuda::cluster_of(config), config.get("resident", 1)};
  const int channels = config.get("tile_n"), tokens = config.get("tile_m");
  const int groups_n = config.get("groups_n"), groups_k = config.get("groups_k", 1);
  for (int i = 0; i < kWgmmaTileCount; ++i) {
    const WgmmaTile& tile = kWgmmaTiles[i];
    if (tile.channels() == channels && tile.tokens == tokens && tile.groups_n == groups_n &&
        tile.groups_k == groups_k) {
      choice.tile = i;
    }
  }
  return choice;
}

Config WgmmaChoice::config() const {
  Config config{
      "wgmma",
      {{"tile_n", shape().channels()}, {"tile_m", shape().tokens}, {"groups_n", shape().groups_n}}};
  if (shape().groups_k > 1) config.fields.emplace_back("groups_k", shape().groups_k);
  cuda::add_launch_fields(config, cluster, resident);
  return config;
}

std::string why_unusable(const WgmmaChoice& choice, const Problem& problem,
                         const DeviceInfo& device) {
  if (choice.tile < 0)
    return "this build has no tile with its tile_n, tile_m, groups_n and groups_k";
  const WgmmaTile& tile = choice.shape();
  if (!tile.serves(problem.groupsize, problem.zero_points)) {
    return "its tile is not built for this groupsize or for zero points";
  }
  const std::string reason =
      cuda::why_unlaunchable(choice.cluster, choice.resident, tile.tokens, tile.resident,
                             ceil_div(problem.k, tile.stage_depth()));
  if (!reason.empty()) return reason;
  if (choice.splits() && !tile.can_split()) return "its tile takes no split_k";
  SharedLayout shared;
  // A consumer holds one stage while it waits for the next.
  if (lay_out(choice, problem, device, shared) < std::max(3, 2 * tile.groups_k)) {
    return "it needs more shared memory than the card has";
  }
  return {};
}

std::string why_config_unusable(const Config& config, const Problem& problem,
                                const DeviceInfo& device) {
  const std::string unknown =
      cuda::why_unknown_field(config, {"tile_n", "tile_m", "groups_n", "groups_k", "split_k",
                                       "cluster_n", "cluster_m", "resident"});
  return unknown.empty() ? why_unusable(WgmmaChoice::of(config), problem, device) : unknown;
}

int zero_stages(const WgmmaChoice& choice, const Problem& problem, DType zero_points) {
  if (!problem.zero_points || choice.shape().is_narrow()) return 0;
  return ceil_div(problem.k, problem.groupsize * groups_per_zero_stage(zero_points));
}

WgmmaPlan plan_of(const WgmmaChoice& choice, const Problem& problem, const DeviceInfo& device) {
  const WgmmaTile& tile = choice.shape();
  WgmmaPlan plan;
  plan.stages = lay_out(choice, problem, device, plan.shared);
  plan.depth_stages = ceil_div(problem.k, tile.stage_depth());
  const int cluster_tokens = tile.tokens * choice.cluster.m;
  plan.raster = {static_cast<int>(ceil_div(problem.m, cluster_tokens)),
                 static_cast<int>(ceil_div(problem.n, tile.channels() * choice.cluster.n)),
                 cuda::band_height(cluster_tokens, problem.k, device)};
  // A cell that is only asked about may have more tiles than any memory holds.
  plan.clusters = std::min<int64_t>(int64_t{plan.raster.tiles_m} * plan.raster.tiles_n, INT_MAX);
  if (tile.persists() && choice.cluster.k == 1) {
    const int at_once =
        cuda::processors_for_clusters(device, choice.cluster.blocks()) / choice.cluster.blocks();
    plan.clusters = std::min(plan.clusters, at_once);
  }
  return plan;
}

}  // namespace paddle_tune::fp8int4
