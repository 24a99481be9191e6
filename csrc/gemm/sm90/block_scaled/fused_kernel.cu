// The block-scaled kernel's instances that activate their output or gather their rows.
#include "gemm/sm90/block_scaled/kernel.cuh"

namespace paddle_tune::gemm::block_scaled {
namespace {

template <bool kOffsets, bool kActivates, bool kGathers>
const void* instance() {
  return reinterpret_cast<void*>(
      block_scaled_kernel<Cta<kFusedTile, kOffsets, kActivates, kGathers>>);
}

}  // namespace

const void* fused_kernel_for(Fusion fusion, RowLayout layout) {
  if (layout != RowLayout::kOffsets) return instance<false, true, false>();
  if (!fusion.gathers) return instance<true, true, false>();
  return fusion.activates ? instance<true, true, true>() : instance<true, false, true>();
}

}  // namespace paddle_tune::gemm::block_scaled
