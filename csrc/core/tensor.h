// A plain view of a framework's tensor. It owns nothing.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <string_view>
#include <vector>

#include "core/device.h"
#include "core/dtype.h"
#include "core/error.h"

namespace paddle_tune {

constexpr int64_t kUnknownSize = -1;  // In shape inference, a size that only the run will give.

// Sizes or strides, held without allocating.
class Shape {
 public:
  static constexpr int kMaxRank = 9;

  Shape() = default;
  Shape(std::initializer_list<int64_t> sizes) : Shape(sizes.begin(), sizes.size()) {}
  Shape(const std::vector<int64_t>& sizes) : Shape(sizes.data(), sizes.size()) {}
  Shape(const int64_t* sizes, size_t rank) {
    for (size_t axis = 0; axis < rank; ++axis) push_back(sizes[axis]);
  }

  int rank() const { return rank_; }
  int64_t operator[](int axis) const { return sizes_[axis]; }
  int64_t& operator[](int axis) { return sizes_[axis]; }
  int64_t back() const { return sizes_[rank_ - 1]; }
  const int64_t* begin() const { return sizes_; }
  const int64_t* end() const { return sizes_ + rank_; }
  std::vector<int64_t> to_vector() const { return {begin(), end()}; }

  void push_back(int64_t size) {
    if (rank_ == kMaxRank) fail("a tensor may have at most ", kMaxRank, " dimensions");
    sizes_[rank_++] = size;
  }
  Shape without_last() const { return Shape(sizes_, rank_ - 1); }
  Shape with_last(int64_t size) const {
    Shape longer = *this;
    longer.push_back(size);
    return longer;
  }

  // kUnknownSize if any size is unknown.
  int64_t elements() const;
  // An unknown size matches any.
  bool matches(const Shape& other) const;

 private:
  int64_t sizes_[kMaxRank] = {};
  int rank_ = 0;
};

struct Tensor {
  void* data = nullptr;
  DType dtype = DType::kOther;
  Shape shape;
  Shape strides;  // In elements. Left empty, the tensor is dense and row-major.
  int device = kCpu;
  std::string_view other_dtype = "another dtype";  // What errors call a dtype of kOther.
  int64_t other_bytes = 0;  // The size of an element of kOther; 0 if it is not plain bytes.

  std::string_view dtype_name() const;
  int64_t element_bytes() const { return dtype == DType::kOther ? other_bytes : size_of(dtype); }
  int64_t stride(int axis) const;
  bool is_contiguous() const;
  // The elements from its first to its last; negative if a stride is, or if that overflows.
  int64_t span() const;
};

// The names are NumPy's and Paddle's: "float8_e4m3fn", "bfloat16". Unknown ones give kOther.
DType dtype_named(std::string_view name);
std::string_view name_of(DType dtype);

std::ostream& operator<<(std::ostream& text, const Shape& shape);

}  // namespace paddle_tune
