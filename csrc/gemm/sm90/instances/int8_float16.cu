// One dtype a file, so that they compile in parallel.
#include "gemm/sm90/instances/int8.cuh"

template const void* paddle_tune::mixed_mm::kernel_for<paddle_tune::DType::kFloat16>(int, bool);
