// Paddle's tensors and errors as the core's, and back.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/error.h"
#include "core/tensor.h"
#include "paddle/common/enforce.h"
#include "paddle/phi/api/all.h"

namespace paddle_tune {

// This function is all that GPU Paddle compiles differently.
#ifdef PADDLE_WITH_CUDA
inline Stream stream_of(const paddle::Tensor& tensor) {
  return tensor.is_gpu() ? static_cast<Stream>(tensor.stream()) : nullptr;
}
#else
inline Stream stream_of(const paddle::Tensor&) { return nullptr; }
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

// Inference knows only a tensor's shape.
inline Tensor view(const std::vector<int64_t>& shape) {
  Tensor result;
  result.shape = shape;
  return result;
}

// Paddle has made every input of a custom op row-major.
inline Tensor view(const paddle::Tensor& tensor) {
  Tensor result;
  for (const auto& [dtype, name] : kDataTypeNames) {
    if (dtype != tensor.dtype()) continue;
    result.dtype = dtype_named(name);
    result.other_dtype = name;
    break;
  }
  result.shape = Shape(tensor.dims().Get(), tensor.dims().size());
  if (!tensor.has_allocation()) fail("a tensor of shape ", result.shape, " holds no data");
  result.other_bytes = phi::SizeOf(tensor.dtype());
  result.device = device_of(tensor);
  if (tensor.numel() > 0) result.data = const_cast<void*>(tensor.data());
  return result;
}

template <class Input>
std::optional<Tensor> view(const paddle::optional<Input>& input) {
  if (!input) return std::nullopt;
  return view(*input);
}

// Uninitialised memory on the device of `beside`.
inline paddle::Tensor empty(const Shape& shape, paddle::DataType dtype,
                            const paddle::Tensor& beside) {
  return paddle::empty(shape.to_vector(), dtype, beside.place());
}

inline paddle::Tensor moved(const paddle::Tensor& tensor, const paddle::Place& place) {
  return tensor.place() == place ? tensor : tensor.copy_to(place, /*blocking=*/true);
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

// Translating<function>::call is `function` with its errors translated.
template <auto kFunction>
struct Translating;

template <class Result, class... Parameters, Result (*kFunction)(Parameters...)>
struct Translating<kFunction> {
  static Result call(Parameters... arguments) {
    try {
      return kFunction(arguments...);
    } catch (const Error& error) {
      throw_for_python(error);
    }
  }
};

}  // namespace paddle_tune
