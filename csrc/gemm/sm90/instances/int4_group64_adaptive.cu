#include "gemm/formats/int4_sm90.cuh"
#include "gemm/sm90/mixed_input/adaptive_kernel.cuh"

namespace paddle_tune::gemm::mixed_input {

template const void* adaptive_instance<Int4, 64>(int, bool);

}  // namespace paddle_tune::gemm::mixed_input
