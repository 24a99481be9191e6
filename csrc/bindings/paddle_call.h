// What the Paddle ops share: the types of their signatures, inference and call options.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "bindings/paddle_tensor.h"
#include "core/call.h"

namespace paddle_tune {

using Tensors = std::vector<paddle::Tensor>;
using Sizes = std::vector<int64_t>;
using DataTypes = std::vector<paddle::DataType>;
using paddle::DataType;
using paddle::optional;

// An exception in inference aborts the process. So bad shapes give `rank` unknown sizes there,
// and the error comes when the program runs.
template <class Infer>
Sizes inferred(size_t rank, Infer infer) {
  try {
    return infer().to_vector();
  } catch (const Error&) {
    return Sizes(rank, kUnknownSize);
  }
}

// Paddle's stream and allocator for the device of `input`, which must outlive the options.
inline CallOptions call_options(const paddle::Tensor& input, const std::string& config) {
  // Paddle reuses freed memory in stream order, so this may go while the kernel is still queued.
  const auto allocate = [&input, workspace = paddle::Tensor()](size_t bytes) mutable {
    workspace = empty({static_cast<int64_t>(bytes)}, DataType::INT8, input);
    return workspace.data();
  };
  return {stream_of(input), config, allocate};
}

}  // namespace paddle_tune
