// A choice's weight, for a kernel that reads it while the previous one still runs.
#pragma once

#include "cuda/convert.cuh"

namespace paddle_tune::moe {

__device__ __forceinline__ float router_weight(const void* weights, DType dtype, int choice) {
  if (dtype == DType::kFloat32) return __ldcg(static_cast<const float*>(weights) + choice);
  return cuda::unpack_pair(__ldcg(static_cast<const uint16_t*>(weights) + choice), dtype).x;
}

}  // namespace paddle_tune::moe
