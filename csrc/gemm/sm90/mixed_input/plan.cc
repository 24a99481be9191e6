#include "gemm/sm90/mixed_input/plan.h"

#include <algorithm>

#include "core/error.h"
#include "gemm/sm90/mixed_input/group_sums.h"

namespace paddle_tune::gemm::mixed_input {

// Scales get room for float32, so that a config suits every dtype.
int lay_out(const Choice& choice, const Problem& problem, const DeviceInfo& device,
            SharedLayout& shared, FusedLayout& fused) {
  const Tile& tile = choice.shape();
  const bool scales_sums = problem.scales_group_sums();
  const bool sums_x = scales_sums && problem.zero_points && tile.is_narrow();
  const DecodeScales scales =
      scales_sums ? DecodeScales{problem.groupsize, 4, sums_x * kOnesBytes, sums_x * 4}
                  : instances_for(problem).decode_scales;
  const int scale_count = scales.k ? ceil_div(tile.stage_values(), scales.k) * tile.channels() : 0;
  shared.scale_bytes = scale_count * scales.bytes;
  shared.stage_bytes = round_up(tile.x_bytes() + tile.weight_bytes() + shared.scale_bytes +
                                    scale_count * scales.zero_point_bytes,
                                cuda::kTileAlignment);

  int split_k_bytes =
      cuda::split_k_bytes(tile.channels(), tile.tokens, choice.cluster.k, tile.warpgroups_k);
  if (tile.keeps_own_part()) split_k_bytes -= split_k_bytes / choice.cluster.k;
  // A buffer of its own spares the cluster a barrier, but must leave the ring enough stages.
  const int room = choice.shared_room(device);
  const bool reuses_stages =
      choice.splits() && !tile.is_narrow() &&
      (!tile.keeps_own_part() || room - split_k_bytes < 6 * shared.stage_bytes);
  int result_bytes = 0;
  if (choice.splits() && !reuses_stages) result_bytes = split_k_bytes;
  const bool has_boxes = !choice.splits() && !tile.is_narrow();
  if (has_boxes) {
    const int rows =
        tile.adaptive ? tile.mma_tiles * tile.tokens : tile.box_buffers() * tile.box_tokens();
    result_bytes = tile.warpgroups_n * rows * 128;
  }
  const int vector_bytes = round_up(
      tile.adaptive ? kQueuedWork * tile.slot_vector_bytes()
                    : 4 * (kChannelTerms * tile.channels() + tile.warpgroups_n * tile.tokens),
      128);
  const int barrier_bytes =
      tile.adaptive ? kBarrierAndQueueBytes + kAdaptiveBarrierBytes : cuda::kAllBarrierBytes;
  // A gated store stages its sums in the boxes, or else in the ring if it has no more tiles to
  // take.
  const Fusion& fusion = choice.fusion;
  const int own_tokens = cuda::split_run(tile.tokens, choice.cluster.k) * 8;
  const int staged_bytes = fusion.activates && !has_boxes ? 2 * own_tokens * tile.channels() : 0;
  const bool stages_in_ring = !has_boxes && !tile.adaptive && (choice.splits() || !tile.persists());
  const int staging_bytes = stages_in_ring ? 0 : staged_bytes;
  const int source_bytes = fusion.gathers ? kQueuedWork * 4 * tile.tokens : 0;
  // One window of a sort's offsets is read before the first tile is staged, so it can lie there.
  const bool keeps_ends = fusion.sorts && problem.experts > kWidestWindow;
  const int end_bytes = keeps_ends ? round_up(4 * problem.experts, 16) : 0;
  const int rest = result_bytes + vector_bytes + scales.constant_bytes + staging_bytes +
                   source_bytes + end_bytes + barrier_bytes;

  int stages = std::min((room - rest) / shared.stage_bytes, kMostUsefulStages);
  stages -= stages % tile.warpgroups_k;
  const int stages_end = stages * shared.stage_bytes;
  const int reused_bytes = reuses_stages ? split_k_bytes : 0;
  if (stages_end < reused_bytes + (stages_in_ring ? staged_bytes : 0)) return 0;
  shared.results = reuses_stages ? 0 : stages_end;
  shared.vectors = stages_end + result_bytes;
  shared.constants = shared.vectors + vector_bytes;
  const int staging = shared.constants + scales.constant_bytes;
  fused.staging = has_boxes ? shared.results : stages_in_ring ? reused_bytes : staging;
  fused.sources = staging + staging_bytes;
  fused.ends = keeps_ends ? fused.sources + source_bytes : fused.staging;
  shared.barriers = fused.sources + source_bytes + end_bytes;
  shared.total = stages_end + rest;
  return stages;
}

bool has_room(const Choice& choice, const Problem& problem, const DeviceInfo& device) {
  const Tile& tile = choice.shape();
  SharedLayout shared;
  FusedLayout fused;
  // A consumer holds one stage while it waits for the next.
  return lay_out(choice, problem, device, shared, fused) >=
         std::max(tile.adaptive ? 2 : 3, 2 * tile.warpgroups_k);
}

Choice Choice::of(const Config& config, const Problem& problem) {
  const int channels = config.get("tile_n"), tokens = config.get("tile_m");
  const int warpgroups_n = config.get("groups_n"), warpgroups_k = config.get("groups_k", 1);
  const int adaptive = config.get("tile_adaptive");
  Choice choice{Launch::of(config), config.get("spare") != 0};
  const std::vector<Kernel>& kernels = instances_for(problem).kernels;
  for (const Kernel& kernel : kernels) {
    const Tile& tile = kernel.tile;
    if (kernel.function && tile.channels() == channels && tile.tokens == tokens &&
        tile.warpgroups_n == warpgroups_n && tile.warpgroups_k == warpgroups_k &&
        tile.adaptive == adaptive) {
      choice.kernel = &kernel;
      break;
    }
  }
  return choice;
}

cuda::Raster Choice::raster(const Problem& problem, const DeviceInfo& device) const {
  cuda::Raster raster =
      Launch::raster(shape().size(), problem.m, problem.n, problem.x_row_bytes(), device);
  if (shape().adaptive && problem.layout == RowLayout::kDense && !shape().is_narrow()) {
    // More and narrower tiles fill the last wave.
    const int64_t at_once = wave(device);
    const int64_t room = round_up(int64_t{raster.tiles_m} * raster.tiles_n, at_once);
    raster.tiles_m = std::min(room / raster.tiles_n, ceil_div(problem.m, kWidthStep));
  }
  return raster;
}

Config Choice::config() const {
  Config config{"wgmma",
                {{"tile_n", shape().channels()},
                 {"tile_m", shape().tokens},
                 {"groups_n", shape().warpgroups_n}}};
  if (shape().adaptive) config.fields.emplace_back("tile_adaptive", 1);
  if (shape().warpgroups_k > 1) config.fields.emplace_back("groups_k", shape().warpgroups_k);
  add_fields(config);
  if (spare) config.fields.emplace_back("spare", 1);
  return config;
}

std::string why_unusable(const Choice& choice, const Problem& problem, const DeviceInfo& device) {
  if (!choice.kernel) {
    return "this build has no tile with its tile_n, tile_m, tile_adaptive, groups_n and groups_k "
           "for these weights, this groupsize and these zero points";
  }
  const Tile& tile = choice.shape();
  const Instances& instances = instances_for(problem);
  if (problem.layout != RowLayout::kDense && !tile.adaptive) return "experts need tile_adaptive=1";
  if (tile.adaptive && (choice.cluster.m > 1 || choice.cluster.n > (tile.is_narrow() ? 1 : 2))) {
    return "an adaptive tile takes no cluster_m, and cluster_n=2 only above tile_m=32";
  }
  if (choice.cluster.m > 1 && !instances.multicasts) return "these weights take no cluster_m";
  const std::string reason =
      choice.why_unlaunchable(tile.tokens, tile.resident, choice.k_stages(problem));
  if (!reason.empty()) return reason;
  if (choice.spare && (!tile.adaptive || choice.resident < 2))
    return "spare needs tile_adaptive=1 and a resident above 1";
  if (choice.splits() && !tile.can_split()) return "its tile takes no split_k";
  if (!has_room(choice, problem, device)) return "it needs more shared memory than the card has";
  return {};
}

int zero_stages(const Choice& choice, const Problem& problem, DType zero_points) {
  if (!needs_group_sums(choice, problem)) return 0;
  return ceil_div(problem.k, problem.groupsize * groups_per_zero_stage(zero_points));
}

}  // namespace paddle_tune::gemm::mixed_input
