// Compiles a kernel for each tile that serves a weight format and scale mode.
#pragma once

#include <utility>

#include "gemm/sm90/mixed_input/cta.cuh"

namespace paddle_tune::gemm::mixed_input {

// Narrow tiles have a second kernel for zero points.
template <class Kernels, class Weights, int kGroupsize, int kIndex>
const void* instance_of_tile(bool zero_points) {
  constexpr Tile kTile = kTiles[kIndex];
  if constexpr (kTile.adaptive == Kernels::kAdaptive && Weights::has_tile(kTile) &&
                kTile.serves(kGroupsize, false)) {
    if (!zero_points || !kTile.is_narrow()) {
      return Kernels::template of<Shape<kIndex, Weights, kGroupsize, false>>();
    }
    if constexpr (kGroupsize > 0 && kTile.is_narrow() && kTile.serves(kGroupsize, true)) {
      return Kernels::template of<Shape<kIndex, Weights, kGroupsize, true>>();
    }
  }
  return nullptr;
}

template <class Kernels, class Weights, int kGroupsize, int... kIndices>
const void* instance_among(std::integer_sequence<int, kIndices...>, int tile, bool zero_points) {
  constexpr const void* (*kInstances[])(bool) = {
      instance_of_tile<Kernels, Weights, kGroupsize, kIndices>...};
  return kInstances[tile](zero_points);
}

// Null where that is not compiled.
template <class Kernels, class Weights, int kGroupsize>
const void* instance(int tile, bool zero_points) {
  return instance_among<Kernels, Weights, kGroupsize>(std::make_integer_sequence<int, kTileCount>{},
                                                      tile, zero_points);
}

// Instantiated in files of their own, so that they compile beside the fixed tiles.
template <class Weights, int kGroupsize>
const void* adaptive_instance(int tile, bool zero_points);

}  // namespace paddle_tune::gemm::mixed_input
