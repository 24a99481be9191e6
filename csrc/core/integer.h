// Integer helpers, usable in host code and kernels.
#pragma once

#ifdef __CUDACC__
#define PADDLE_TUNE_HOST_DEVICE __host__ __device__
#else
#define PADDLE_TUNE_HOST_DEVICE
#endif

namespace paddle_tune {

template <class A, class B>
PADDLE_TUNE_HOST_DEVICE constexpr A ceil_div(A value, B divisor) {
  return (value + divisor - 1) / divisor;
}

template <class A, class B>
PADDLE_TUNE_HOST_DEVICE constexpr A round_up(A value, B multiple) {
  return ceil_div(value, multiple) * multiple;
}

}  // namespace paddle_tune
