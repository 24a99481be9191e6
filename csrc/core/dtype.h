// Element types, shared by host code and kernels.
#pragma once

namespace paddle_tune {

enum class DType : int {
  kFloat8E4M3,
  kInt8,
  kInt32,
  kFloat16,
  kBFloat16,
  kFloat32,
  kUInt8,
  kInt64,
  kOther
};

constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::kInt64:
      return 8;
    case DType::kInt32:
    case DType::kFloat32:
      return 4;
    case DType::kFloat16:
    case DType::kBFloat16:
      return 2;
    default:
      return 1;
  }
}

}  // namespace paddle_tune
