#include "gemm/formats/int8_sm90.cuh"
#include "gemm/sm90/mixed_input/kernel.cuh"

namespace paddle_tune::gemm::mixed_input {

const Instances kInt8Float16[2] = {instances_of<Int8RowMajor<DType::kFloat16>, 0>(),
                                   instances_of<Int8Transposed<DType::kFloat16>, 0>()};

}  // namespace paddle_tune::gemm::mixed_input
