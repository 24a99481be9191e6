// Turns a CUDA status into the core's Error. Only for CUDA builds.
#pragma once

#include <cuda_runtime_api.h>

#include "core/error.h"

namespace paddle_tune {

inline void check_cuda(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would report it again.
  fail<Error>("CUDA failed while ", doing, ": ", cudaGetErrorString(status));
}

}  // namespace paddle_tune
