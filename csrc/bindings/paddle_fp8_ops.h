// The fp8 GEMMs and their quantisers on Paddle's tensors, with their inference.
#pragma once

#include "bindings/paddle_call.h"
#include "ops/fp8_block/op.h"
#include "ops/fp8int4/op.h"
#include "ops/fp8int4/weights.h"
#include "ops/quantize_fp8/op.h"

namespace paddle_tune {

// Weights: prepared on the host, and returned to the device that they came from.

inline Tensors quantize_int4(const paddle::Tensor& w, const std::string& scale_dtype,
                             int groupsize) {
  const paddle::Tensor host = moved(w, paddle::CPUPlace());
  const Shape shape = view(host).shape;
  const paddle::Tensor weight = empty(fp8int4::packed_shape(shape), DataType::INT8, host);
  const paddle::Tensor scale =
      empty(fp8int4::scale_shape(shape, groupsize), paddle_dtype(scale_dtype), host);
  fp8int4::quantize(view(host), groupsize, view(weight), view(scale));
  return {moved(weight, w.place()), moved(scale, w.place())};
}

inline std::vector<Sizes> quantize_int4_shapes(const Sizes& w, const std::string&, int groupsize) {
  return {inferred(2, [&] { return fp8int4::packed_shape(w); }),
          inferred(groupsize > 0 ? 2 : 1, [&] { return fp8int4::scale_shape(w, groupsize); })};
}

inline DataTypes quantize_int4_dtypes(const DataType&, const std::string& scale_dtype) {
  return {DataType::INT8, paddle_dtype(scale_dtype)};
}

// Packing and unpacking differ only in these two functions.
template <Shape (*kOutputShape)(const Shape&), void (*kConvert)(const Tensor&, const Tensor&)>
struct Repack {
  static Tensors run(const paddle::Tensor& input) {
    const paddle::Tensor host = moved(input, paddle::CPUPlace());
    const paddle::Tensor output = empty(kOutputShape(view(host).shape), DataType::INT8, host);
    kConvert(view(host), view(output));
    return {moved(output, input.place())};
  }
  static std::vector<Sizes> shapes(const Sizes& input) {
    return {inferred(2, [&] { return kOutputShape(input); })};
  }
  static DataTypes dtypes(const DataType&) { return {DataType::INT8}; }
};
using Pack = Repack<fp8int4::packed_shape, fp8int4::pack>;
using Unpack = Repack<fp8int4::unpacked_shape, fp8int4::unpack>;

// Activations.

inline Tensors quantize_activations(const paddle::Tensor& x, int groupsize) {
  const Tensor input = view(x);
  const paddle::Tensor scales =
      empty(quantize_fp8::scales_shape(input.shape, groupsize), DataType::FLOAT32, x);
  const paddle::Tensor out = empty(input.shape, DataType::FLOAT8_E4M3FN, x);
  quantize_fp8::quantize(input, groupsize, view(out), view(scales), stream_of(x));
  return {out, scales};
}

inline std::vector<Sizes> quantize_activations_shapes(const Sizes& x, int groupsize) {
  return {x, inferred(1, [&] { return quantize_fp8::scales_shape(x, groupsize); })};
}

inline DataTypes quantize_activations_dtypes(const DataType&) {
  return {DataType::FLOAT8_E4M3FN, DataType::FLOAT32};
}

// fp8 x int4. Input is a tensor when the op runs, and a shape in inference.

template <class Input>
fp8int4::Operands fp8int4_operands(const Input& x, const Input& weight, const Input& scale,
                                   const optional<Input>& zero_points, const optional<Input>& bias,
                                   const optional<Input>& x_scale, int groupsize) {
  return {view(x),    view(weight),  view(scale), view(zero_points),
          view(bias), view(x_scale), groupsize};
}

// FastDeploy tags float16 scales as bfloat16, and a static program has no way to retag a tensor.
inline void read_scales_as_float16(fp8int4::Operands& operands) {
  const auto retag = [](Tensor& tensor) {
    if (tensor.dtype == DType::kBFloat16) tensor.dtype = DType::kFloat16;
  };
  retag(operands.scale);
  if (operands.zero_points) retag(*operands.zero_points);
}

inline Tensors fp8int4_gemm(const paddle::Tensor& x, const paddle::Tensor& weight,
                            const paddle::Tensor& scale,
                            const optional<paddle::Tensor>& zero_points,
                            const optional<paddle::Tensor>& bias,
                            const optional<paddle::Tensor>& x_scale, int groupsize,
                            const std::string& out_dtype, float out_scale, bool fast_accum,
                            const std::string& config, bool float16_bits) {
  auto operands = fp8int4_operands(x, weight, scale, zero_points, bias, x_scale, groupsize);
  operands.out_scale = out_scale;
  operands.fast_accum = fast_accum;
  if (float16_bits) read_scales_as_float16(operands);
  const paddle::Tensor out = empty(fp8int4::output_shape(operands), paddle_dtype(out_dtype), x);
  fp8int4::gemm(operands, view(out), call_options(x, config));
  return {out};
}

inline std::vector<Sizes> fp8int4_gemm_shapes(const Sizes& x, const Sizes& weight,
                                              const Sizes& scale,
                                              const optional<Sizes>& zero_points,
                                              const optional<Sizes>& bias,
                                              const optional<Sizes>& x_scale, int groupsize) {
  return {inferred(x.size(), [&] {
    return fp8int4::output_shape(
        fp8int4_operands(x, weight, scale, zero_points, bias, x_scale, groupsize));
  })};
}

inline DataTypes fp8int4_gemm_dtypes(const DataType&, const DataType&, const DataType&,
                                     const optional<DataType>&, const optional<DataType>&,
                                     const optional<DataType>&, int, const std::string& out_dtype) {
  return {paddle_dtype(out_dtype)};
}

// Block-scaled fp8. It writes in place, so Paddle infers the result from `out`.
//
// Paddle copies an input that is not row-major. So strided scales come as the flat run of memory
// that they lie in, with their real shape and strides as attributes.
inline void fp8_block_gemm(const paddle::Tensor& lhs, const paddle::Tensor& lhs_scales,
                           const paddle::Tensor& rhs, const paddle::Tensor& rhs_scales,
                           paddle::Tensor& out, const optional<paddle::Tensor>& routing, int layout,
                           int64_t expected_m, const std::string& config, const Sizes& scales_shape,
                           const Sizes& scales_strides) {
  fp8_block::Operands operands{static_cast<fp8_block::Layout>(layout),
                               view(lhs),
                               view(lhs_scales),
                               view(rhs),
                               view(rhs_scales),
                               view(routing).value_or(Tensor{}),
                               expected_m};
  if (!scales_shape.empty()) {
    operands.lhs_scales.shape = scales_shape;
    operands.lhs_scales.strides = scales_strides;
  }
  fp8_block::gemm(operands, view(out), call_options(lhs, config));
}

}  // namespace paddle_tune
