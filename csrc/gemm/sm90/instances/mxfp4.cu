#include "gemm/formats/mxfp4_sm90.cuh"
#include "gemm/sm90/mixed_input/kernel.cuh"

namespace paddle_tune::gemm::mixed_input {

const Instances kMxfp4 = instances_of<Mxfp4, 0>();

}  // namespace paddle_tune::gemm::mixed_input
