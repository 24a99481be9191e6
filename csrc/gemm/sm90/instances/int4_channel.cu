#include "gemm/formats/int4_sm90.cuh"
#include "gemm/sm90/mixed_input/kernel.cuh"

namespace paddle_tune::gemm::mixed_input {

const Instances kInt4Channel = instances_of<Int4, 0>();

}  // namespace paddle_tune::gemm::mixed_input
