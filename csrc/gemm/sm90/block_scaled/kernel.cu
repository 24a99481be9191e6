// The block-scaled kernel's plain instances: each tile, for every row layout.
#include <utility>

#include "gemm/sm90/block_scaled/kernel.cuh"

namespace paddle_tune::gemm::block_scaled {
namespace {

template <bool kOffsets, int... kIndices>
const void* instance(int tile, std::integer_sequence<int, kIndices...>) {
  const void* const instances[] = {reinterpret_cast<void*>(
      block_scaled_kernel<Cta<kIndices, kOffsets && !kTiles[kIndices].swapped>>)...};
  return instances[tile];
}

}  // namespace

const void* kernel_for(int tile, RowLayout layout) {
  constexpr auto kIndices = std::make_integer_sequence<int, kTileCount>{};
  return layout == RowLayout::kOffsets ? instance<true>(tile, kIndices)
                                       : instance<false>(tile, kIndices);
}

}  // namespace paddle_tune::gemm::block_scaled
