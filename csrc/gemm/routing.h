// Which expert's weights multiply which rows of x.
#pragma once

#include <cstdint>

namespace paddle_tune::gemm {

constexpr int kContiguousRows = 128;  // The contiguous layout pads each expert's rows to this.

enum class RowLayout : int {
  kDense,       // One matrix of weights, and no routing values.
  kContiguous,  // A value is a row's expert, or -1 for padding.
  kMasked,      // Each expert has its own matrix of rows, and a value counts the real ones.
};

// GPU kernels take the values on trust, but stay within their buffers whatever those hold.
struct Routing {
  RowLayout layout = RowLayout::kDense;
  int experts = 1;
  int rows = 0;  // Of x; masked: of one expert.
  const int32_t* values = nullptr;
};

}  // namespace paddle_tune::gemm
