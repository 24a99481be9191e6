// The Hopper mixed-input family: from a config and checked arguments to the launch.
#include <algorithm>

#include "gemm/sm90/mixed_input/cost.h"
#include "gemm/sm90/mixed_input/group_sums.h"

namespace paddle_tune::gemm::mixed_input {
namespace {

constexpr int64_t kMostWorkspaceBytes = 64 << 20;

// For the widest dtype, so that the workspace follows from the problem alone.
int64_t workspace_row_bytes(const Problem& problem) {
  return group_sums_row_bytes(problem.k, problem.groupsize, DType::kFloat32);
}

// The tokens that one launch takes when their group sums must fit in the workspace. Experts'
// rows cannot be cut on the host, which does not know them.
int64_t tokens_per_launch(const Problem& problem) {
  if (problem.layout != RowLayout::kDense) return problem.x_rows();
  const int64_t fitting = kMostWorkspaceBytes / workspace_row_bytes(problem);
  return std::min(problem.m, std::max<int64_t>(fitting > 256 ? fitting / 256 * 256 : fitting, 1));
}

// Only narrow fixed tiles store float32, so another config gives way to one that every format has.
Choice for_float32(const Choice& choice, const Problem& problem) {
  if (choice.shape().is_narrow() && !choice.shape().adaptive) return choice;
  return Choice::of({"wgmma", {{"tile_n", 128}, {"tile_m", 32}, {"groups_n", 2}, {"resident", 2}}},
                    problem);
}

// Gathering spares a copy of each row, but costs a tile that is bound by its products about a sixth
// of its speed: it loses multicast, and issue slots. So there it pays only where N is small.
// With bfloat16 x it also spares a launch, which is worth more to a narrower tile than it loses.
bool gains_by_gathering(const Choice& choice, const Problem& problem) {
  constexpr int kMostChannelsAByte = 600, kMostChannelsWithSort = 4096;
  if (problem.n <= kMostChannelsAByte * size_of(problem.x_dtype)) return true;
  if (problem.x_dtype != DType::kBFloat16) return false;
  const Tile& tile = choice.shape();
  return tile.is_narrow() || (tile.can_sort() && problem.x_rows() <= kMostSortedChoices &&
                              problem.n <= kMostChannelsWithSort);
}

class WgmmaFamily : public Family {
 public:
  std::string_view kernel() const override { return "wgmma"; }
  bool runs_on(const DeviceInfo& device) const override { return device.compute_capability == 90; }

  std::vector<Config> candidates(const Problem& problem, const DeviceInfo& device) const override {
    return candidates_of(problem, device);
  }

  std::string why_unusable(const Config& config, const Problem& problem,
                           const DeviceInfo& device) const override {
    const std::string unknown = why_unknown_field(
        config, {"tile_n", "tile_m", "tile_adaptive", "spare", "groups_n", "groups_k", "split_k",
                 "cluster_n", "cluster_m", "resident", "scatters", "activates_apart"});
    return unknown.empty() ? mixed_input::why_unusable(Choice::of(config, problem), problem, device)
                           : unknown;
  }

  Cost cost(const Config& config, const Problem& problem, const DeviceInfo& device) const override {
    return cost_of(Choice::of(config, problem), problem, device);
  }

  size_t workspace_bytes(const Config& config, const Problem& problem) const override {
    if (!needs_group_sums(Choice::of(config, problem), problem)) return 0;
    return tokens_per_launch(problem) * workspace_row_bytes(problem);
  }

  void launch(const Config& config, const Args& args, const DeviceInfo& device,
              Stream stream) const override {
    const Problem& whole = args.problem;
    Choice choice = Choice::of(config, whole).with(args.fusion);
    if (args.out_dtype == DType::kFloat32) choice = for_float32(choice, whole);
    if (!needs_group_sums(choice, whole)) return mixed_input::launch(choice, args, device, stream);
    const int64_t step = tokens_per_launch(whole);
    for (int64_t token = 0; token < whole.x_rows(); token += step) {
      Args part = args;
      if (whole.layout == RowLayout::kDense) part.problem.m = std::min(step, whole.m - token);
      part.x = static_cast<const char*>(args.x) + token * whole.k;
      part.out = static_cast<char*>(args.out) + token * whole.n * size_of(args.out_dtype);
      if (args.x_scale) part.x_scale += token;
      launch_group_sums(part, device, stream);
      mixed_input::launch(choice, part, device, stream);
    }
  }
};

}  // namespace

Fusion wgmma_fusion(const Config& config, const Problem& problem, Fusion wanted,
                    const DeviceInfo& device) {
  const Choice choice = Choice::of(config, problem);
  const Fusion chosen = chosen_fusion(config, {true, gains_by_gathering(choice, problem)});
  Fusion fusion;
  const auto add = [&](bool Fusion::* step, bool is_possible) {
    fusion.*step = wanted.*step && is_possible;
    if (fusion.*step && !has_room(choice.with(fusion), problem, device)) fusion.*step = false;
  };
  add(&Fusion::activates, chosen.activates && instances_for(problem).activates);
  add(&Fusion::gathers,
      chosen.gathers && choice.shape().adaptive && !needs_group_sums(choice, problem));
  add(&Fusion::sorts, fusion.activates && fusion.gathers && choice.shape().can_sort() &&
                          problem.x_rows() <= kMostSortedChoices &&
                          problem.experts <= kMostSortedExperts);
  return fusion;
}

const Family& wgmma_family() {
  static const WgmmaFamily family;
  return family;
}

}  // namespace paddle_tune::gemm::mixed_input
