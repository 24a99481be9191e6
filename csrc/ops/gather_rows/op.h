// out[i...] = x[index[i...]]. A negative index counts from the end, and one that is still out of
// range gives a row of zeros.
#pragma once

#include <string>

#include "core/call.h"
#include "core/tensor.h"

namespace paddle_tune::gather_rows {

struct Operands {
  Tensor x;      // [rows,...], of any dtype
  Tensor index;  // Any shape; int32 or int64
};

// The shape of index, then that of a row. Sizes may be unknown, so inference can use it.
Shape output_shape(const Operands& operands);

// Checks everything, picks a config and launches it.
void gather(const Operands& operands, const Tensor& out, const CallOptions& options);

// The op part of this variant's keys: "gather_rows.int64".
std::string op_name(DType index_dtype);

}  // namespace paddle_tune::gather_rows
