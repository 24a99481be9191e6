// Paddle's tensors and errors as the core's, and back.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>

#include "core/error.h"
#include "core/tensor.h"
#include "paddle/common/enforce.h"
#include "paddle/phi/api/all.h"

// The class is the same with CUDA, but its header would then need those of cuBLAS and cuDNN.
#pragma push_macro("PADDLE_WITH_CUDA")
#undef PADDLE_WITH_CUDA
#include "paddle/phi/core/dense_tensor.h"
#pragma pop_macro("PADDLE_WITH_CUDA")

namespace paddle_tune {

// This function is all that GPU Paddle compiles differently.
#ifdef PADDLE_WITH_CUDA
inline Stream current_stream(const paddle::Tensor& on_gpu) { return on_gpu.stream(); }
#else
inline Stream current_stream(const paddle::Tensor&) { return nullptr; }
#endif

inline int device_of(const paddle::Tensor& tensor) {
  if (tensor.is_gpu()) return tensor.place().GetDeviceId();
  if (tensor.is_cpu() || tensor.is_gpu_pinned()) return kCpu;
  fail("a tensor is on ", tensor.place().DebugString(), "; it must be on the CPU or a CUDA GPU");
}

inline constexpr std::pair<paddle::DataType, std::string_view> kDataTypeNames[] = {
    {paddle::DataType::FLOAT8_E4M3FN, "float8_e4m3fn"},
    {paddle::DataType::INT8, "int8"},
    {paddle::DataType::BFLOAT16, "bfloat16"},
    {paddle::DataType::FLOAT16, "float16"},
    {paddle::DataType::FLOAT32, "float32"},
    {paddle::DataType::INT32, "int32"},
    {paddle::DataType::UINT8, "uint8"},
    {paddle::DataType::INT64, "int64"},
    // The core only copies the rest, but its errors name them.
    {paddle::DataType::FLOAT8_E5M2, "float8_e5m2"},
    {paddle::DataType::FLOAT64, "float64"},
    {paddle::DataType::BOOL, "bool"},
    {paddle::DataType::INT16, "int16"},
    {paddle::DataType::COMPLEX64, "complex64"},
    {paddle::DataType::COMPLEX128, "complex128"},
};

inline paddle::DataType paddle_dtype(std::string_view wanted) {
  for (const auto& [dtype, name] : kDataTypeNames) {
    if (name == wanted) return dtype;
  }
  fail("there is no dtype named ", wanted);
}

inline void set_dtype(Tensor& tensor, paddle::DataType wanted) {
  for (const auto& [dtype, name] : kDataTypeNames) {
    if (dtype != wanted) continue;
    tensor.dtype = dtype_named(name);
    tensor.other_dtype = name;
    tensor.other_bytes = phi::SizeOf(dtype);
    return;
  }
}

// In a static program, a dense tensor may carry the strides of a shape that it had before. They
// then run past its memory, or make elements overlap other than by a broadcast.
inline bool has_stale_strides(const Tensor& tensor, int64_t bytes) {
  const int64_t span = tensor.span();
  if (span < 0 || span > bytes / std::max<int64_t>(tensor.element_bytes(), 1)) return true;
  return span < tensor.shape.elements() &&
         std::count(tensor.strides.begin(), tensor.strides.end(), 0) == 0;
}

inline Tensor view(const paddle::Tensor& tensor) {
  if (!tensor.is_dense_tensor())
    fail<TypeError>("a tensor is sparse or distributed, but must be dense");
  const auto& dense = static_cast<const phi::DenseTensor&>(*tensor.impl());
  const phi::DenseTensorMeta& meta = dense.meta();
  Tensor result;
  set_dtype(result, meta.dtype);
  result.shape = Shape(meta.dims.Get(), meta.dims.size());
  if (result.shape.elements() == 0) return result;
  if (!tensor.has_allocation()) fail("a tensor of shape ", result.shape, " holds no data");
  result.device = device_of(tensor);
  result.data = const_cast<void*>(dense.data());
  if (meta.strides.size() != meta.dims.size()) return result;
  result.strides = Shape(meta.strides.Get(), meta.strides.size());
  if (result.is_contiguous() || has_stale_strides(result, dense.capacity() - meta.offset))
    result.strides = {};
  return result;
}

// Paddle picks the Python exception by the code of its own error class, and makes any other an
// OSError. It has no code for UntunedError, so that one's name leads the message.
[[noreturn]] inline void throw_for_python(const Error& error) {
  const std::string type = error.python_type();
  std::string message = error.what();
  auto code = common::ErrorCode::PRECONDITION_NOT_MET;
  if (type == "ValueError") code = common::ErrorCode::INVALID_ARGUMENT;
  if (type == "TypeError") code = common::ErrorCode::INVALID_TYPE;
  if (type == "UntunedError") message = type + ": " + message;
  common::enforce::EnforceNotMet translated(common::ErrorSummary(code, message), __FILE__,
                                            __LINE__);
  translated.set_error_str(message);
  throw translated;
}

}  // namespace paddle_tune
