// One scale mode a file, so that they compile in parallel.
#include "gemm/sm90/mixed_input/kernel.cuh"

template const void* paddle_tune::fp8int4::wgmma_kernel_for<64>(int, bool);
