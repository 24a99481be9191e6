// The weight formats that kernels decode in registers.
#pragma once

namespace paddle_tune::gemm {

enum class Format : int {
  kInt4,            // See int4.h.
  kMxfp4,           // See mxfp4.h.
  kInt8,            // [K,N]
  kInt8Transposed,  // [N,K]
};

constexpr int weight_bits(Format format) {
  return format == Format::kInt8 || format == Format::kInt8Transposed ? 8 : 4;
}

}  // namespace paddle_tune::gemm
