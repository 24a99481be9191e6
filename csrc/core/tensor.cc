#include "core/tensor.h"

#include <ostream>
#include <utility>

namespace paddle_tune {
namespace {

constexpr std::pair<DType, std::string_view> kDTypeNames[] = {{DType::kFloat8E4M3, "float8_e4m3fn"},
                                                              {DType::kInt8, "int8"},
                                                              {DType::kUInt8, "uint8"},
                                                              {DType::kInt32, "int32"},
                                                              {DType::kInt64, "int64"},
                                                              {DType::kFloat16, "float16"},
                                                              {DType::kBFloat16, "bfloat16"},
                                                              {DType::kFloat32, "float32"}};

}  // namespace

int64_t Shape::elements() const {
  int64_t product = 1;
  for (const int64_t size : *this) {
    if (size < 0) return kUnknownSize;
    if (__builtin_mul_overflow(product, size, &product)) fail("the shape ", *this, " is too large");
  }
  return product;
}

bool Shape::matches(const Shape& other) const {
  if (rank_ != other.rank_) return false;
  for (int axis = 0; axis < rank_; ++axis) {
    if (sizes_[axis] >= 0 && other[axis] >= 0 && sizes_[axis] != other[axis]) return false;
  }
  return true;
}

std::string_view Tensor::dtype_name() const {
  return dtype == DType::kOther ? other_dtype : name_of(dtype);
}

int64_t Tensor::stride(int axis) const {
  if (strides.rank() > 0) return strides[axis];
  int64_t dense = 1;
  for (int inner = axis + 1; inner < shape.rank(); ++inner) dense *= shape[inner];
  return dense;
}

bool Tensor::is_contiguous() const {
  int64_t dense = 1;
  for (int axis = strides.rank() - 1; axis >= 0; --axis) {
    if (shape[axis] != 1 && strides[axis] != dense) return shape.elements() == 0;
    dense *= shape[axis];
  }
  return true;
}

int64_t Tensor::span() const {
  if (shape.elements() <= 0) return shape.elements();
  int64_t total = 1, length = 0;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (__builtin_mul_overflow(shape[axis] - 1, stride(axis), &length) || length < 0 ||
        __builtin_add_overflow(total, length, &total)) {
      return -1;
    }
  }
  return total;
}

DType dtype_named(std::string_view name) {
  for (const auto& [dtype, spelling] : kDTypeNames) {
    if (spelling == name) return dtype;
  }
  return DType::kOther;
}

std::string_view name_of(DType dtype) {
  for (const auto& [known, spelling] : kDTypeNames) {
    if (known == dtype) return spelling;
  }
  return "another dtype";
}

std::ostream& operator<<(std::ostream& text, const Shape& shape) {
  text << '[';
  for (int axis = 0; axis < shape.rank(); ++axis) text << (axis ? ", " : "") << shape[axis];
  return text << ']';
}

}  // namespace paddle_tune
