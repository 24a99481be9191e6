// The weight formats that kernels decode in registers.
#pragma once

namespace paddle_tune::gemm {

// Choose among them with a switch that has no default, so that a new one must be named to compile.
enum class Format : int {
  kInt4,            // See int4.h.
  kMxfp4,           // See mxfp4.h.
  kInt8,            // [K,N]
  kInt8Transposed,  // [N,K]
  kRoundedInt4,     // See rounded_int4.h.
};

// The scales that a format's decode applies, if `k` is not 0.
struct DecodeScales {
  int k = 0, bytes = 0;    // Each channel has `bytes` of them for every `k` values of K.
  int constant_bytes = 0;  // Of shared memory, which the format's write_constants fills.
};

constexpr int weight_bits(Format format) {
  switch (format) {
    case Format::kInt4:
    case Format::kMxfp4:
    case Format::kRoundedInt4:
      break;
    case Format::kInt8:
    case Format::kInt8Transposed:
      return 8;
  }
  return 4;
}

}  // namespace paddle_tune::gemm
