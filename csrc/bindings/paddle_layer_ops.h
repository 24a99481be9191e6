// matmul, mixed_mm and gather_rows on Paddle's tensors, with their inference.
#pragma once

#include "bindings/paddle_call.h"
#include "core/checks.h"
#include "ops/gather_rows/op.h"
#include "ops/matmul/op.h"
#include "ops/mixed_mm/op.h"

namespace paddle_tune {

// Paddle copies an input that is not row-major. So a transposed b comes as the dense [N,K] that it
// is a view of, and is turned back here.
template <class Input>
Tensor weights_view(const Input& b, bool transposed) {
  Tensor weights = view(b);
  if (transposed && weights.shape.rank() == 2) {
    const int64_t n = weights.shape[0], k = weights.shape[1];
    weights.shape = {k, n};
    weights.strides = {1, k};
  }
  return weights;
}

inline Tensors matmul_gemm(const paddle::Tensor& a, const paddle::Tensor& b,
                           const optional<paddle::Tensor>& bias, bool transposed, bool tf32,
                           const std::string& config) {
  const matmul::Operands operands{view(a), weights_view(b, transposed), view(bias), tf32};
  const paddle::Tensor out = empty(matmul::output_shape(operands), a.dtype(), a);
  matmul::gemm(operands, view(out), call_options(a, config));
  return {out};
}

inline Tensors mixed_gemm(const paddle::Tensor& a, const paddle::Tensor& b,
                          const optional<paddle::Tensor>& scale, bool transposed,
                          const std::string& config) {
  const mixed_mm::Operands operands{view(a), weights_view(b, transposed), view(scale)};
  const paddle::Tensor out = empty(mixed_mm::output_shape(operands), a.dtype(), a);
  mixed_mm::gemm(operands, view(out), call_options(a, config));
  return {out};
}

// Both GEMMs infer alike: their third input has no say.
inline std::vector<Sizes> product_shapes(const Sizes& a, const Sizes& b, const optional<Sizes>&,
                                         bool transposed) {
  return {inferred(a.size(), [&] { return product_shape(a, weights_view(b, transposed).shape); })};
}

inline DataTypes product_dtypes(const DataType& a, const DataType&, const optional<DataType>&) {
  return {a};
}

inline Tensors gather(const paddle::Tensor& x, const paddle::Tensor& index,
                      const std::string& config) {
  const gather_rows::Operands operands{view(x), view(index)};
  const paddle::Tensor out = empty(gather_rows::output_shape(operands), x.dtype(), x);
  gather_rows::gather(operands, view(out), call_options(x, config));
  return {out};
}

inline std::vector<Sizes> gather_shapes(const Sizes& x, const Sizes& index) {
  return {inferred(1, [&] { return gather_rows::output_shape({view(x), view(index)}); })};
}

inline DataTypes gather_dtypes(const DataType& x, const DataType&) { return {x}; }

}  // namespace paddle_tune
