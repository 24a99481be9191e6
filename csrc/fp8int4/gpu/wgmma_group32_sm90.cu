// One scale mode a file, so that they compile in parallel.
#include "fp8int4/gpu/wgmma_kernel.cuh"

template const void* paddle_tune::fp8int4::wgmma_kernel_for<32>(int, bool);
