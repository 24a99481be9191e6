// The portable kernel for float16 and bfloat16 x.
#include "gemm/sm80/kernel.cuh"
#include "gemm/sm80/sixteen_bit_loops.cuh"

namespace paddle_tune::gemm::mixed_input::sm80 {

const void* sixteen_bit_kernel(DType x_dtype, int tokens) {
  return x_dtype == DType::kFloat16 ? kernel_for<DType::kFloat16, SixteenBitLoops>(tokens)
                                    : kernel_for<DType::kBFloat16, SixteenBitLoops>(tokens);
}

}  // namespace paddle_tune::gemm::mixed_input::sm80
