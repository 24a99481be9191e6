// Compiles a kernel for each tile that serves a weight format and scale mode, and registers them.
#pragma once

#include <utility>

#include "gemm/sm90/mixed_input/cta.cuh"
#include "gemm/sm90/mixed_input/instances.h"

namespace paddle_tune::gemm::mixed_input {

// Where group sums are scaled, narrow tiles have a second kernel for zero points.
template <class Kernels, class Weights, int kGroupsize, int kIndex>
void register_tile(Instances& instances, bool zero_points) {
  constexpr Tile kTile = Shape<kIndex, Weights, kGroupsize, false>::kTile;
  Kernel& kernel = instances.kernels[kIndex];
  kernel.tile = kTile;
  if constexpr (kTile.adaptive == Kernels::kAdaptive && Weights::has_tile(kTile, kGroupsize)) {
    if (!zero_points || !kTile.is_narrow() || kGroupsize == 0) {
      kernel.function = Kernels::template of<Shape<kIndex, Weights, kGroupsize, false>>();
    } else if constexpr (kGroupsize > 0 && kTile.is_narrow() && kTile.can_sum_x()) {
      kernel.function = Kernels::template of<Shape<kIndex, Weights, kGroupsize, true>>();
    }
  }
}

template <class Kernels, class Weights, int kGroupsize, int... kIndices>
void register_tiles(const Problem& problem, std::integer_sequence<int, kIndices...>) {
  Instances& instances = instances_to_fill(problem);
  instances.kernels.resize(sizeof...(kIndices));
  instances.weight_map = Weights::weight_map;
  instances.divisor = Weights::divisor(problem.groupsize);
  instances.needs_promotion = Weights::kNeedsPromotion;
  instances.multicasts = Weights::kMulticasts;
  instances.activates = Weights::kActivates;
  instances.decode_clocks = Weights::kDecodeClocks;
  instances.decode_scales = Weights::decode_scales(problem.groupsize);
  if (!problem.zero_points) instances.decode_scales.zero_point_bytes = 0;
  (register_tile<Kernels, Weights, kGroupsize, kIndices>(instances, problem.zero_points), ...);
}

struct ScaleMode {
  int groupsize = 0;  // 0 is one scale a channel.
  bool zero_points = false;
};
using ScaleModes = std::initializer_list<ScaleMode>;

// kGroupsize is that of a main loop that scales group sums.
template <class Kernels, class Weights, int kGroupsize = 0>
bool register_kernels(ScaleModes modes = {ScaleMode{}}) {
  Problem problem;
  problem.format = Weights::kFormat;
  problem.x_dtype = Weights::kXType;
  for (const ScaleMode& mode : modes) {
    problem.groupsize = mode.groupsize;
    problem.zero_points = mode.zero_points;
    register_tiles<Kernels, Weights, kGroupsize>(
        problem, std::make_integer_sequence<int, std::size(Weights::kTiles)>{});
  }
  return true;
}

}  // namespace paddle_tune::gemm::mixed_input
