#include "gemm/formats/rounded_int4_sm90.cuh"
#include "gemm/sm90/mixed_input/kernel.cuh"

namespace paddle_tune::gemm::mixed_input {

const Instances kRoundedInt4 = instances_of<RoundedInt4, 0>();

}  // namespace paddle_tune::gemm::mixed_input
