// mixed_mm's instances of the Hopper kernel of fp8 x int4.
#pragma once

#include "gemm/formats/int8.cuh"
#include "gemm/sm90/mixed_input/kernel.cuh"

namespace paddle_tune::mixed_mm {

template <class Weights, int kIndex>
const void* instance() {
  if constexpr (has_tile(fp8int4::kWgmmaTiles[kIndex])) {
    return reinterpret_cast<void*>(
        fp8int4::wgmma_kernel<fp8int4::Shape<kIndex, 0, false, Weights>>);
  }
  return nullptr;
}

template <class Weights, int... kIndices>
const void* instance(int tile, std::integer_sequence<int, kIndices...>) {
  constexpr const void* (*kInstances[])() = {instance<Weights, kIndices>...};
  return kInstances[tile]();
}

template <DType kDType>
const void* kernel_for(int tile, bool transposed) {
  constexpr std::make_integer_sequence<int, fp8int4::kWgmmaTileCount> kTiles;
  return transposed ? instance<Transposed<kDType>>(tile, kTiles)
                    : instance<RowMajor<kDType>>(tile, kTiles);
}

}  // namespace paddle_tune::mixed_mm
