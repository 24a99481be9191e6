// Registers the Paddle custom ops. They turn Paddle's tensors into the core's views, allocate
// outputs and translate errors; every check and choice is the core's. paddle_tune/ops/ is their
// only caller. Their code is in headers, so that Paddle's own are parsed only once.
#include "bindings/paddle_fp8_ops.h"
#include "bindings/paddle_layer_ops.h"

#define KERNEL(function) PD_KERNEL(paddle_tune::Translating<paddle_tune::function>::call)
// An inference function takes the op's first attributes, as many as it needs.
#define SHAPES(function) PD_INFER_SHAPE(paddle_tune::function)
#define DTYPES(function) PD_INFER_DTYPE(paddle_tune::function)

PD_BUILD_OP(paddle_tune_quantize_int4)
    .Inputs({"w"})
    .Attrs({"scale_dtype: std::string", "groupsize: int"})
    .Outputs({"weight", "scale"})
    .SetKernelFn(KERNEL(quantize_int4))
    .SetInferShapeFn(SHAPES(quantize_int4_shapes))
    .SetInferDtypeFn(DTYPES(quantize_int4_dtypes));

PD_BUILD_OP(paddle_tune_pack_int4)
    .Inputs({"q"})
    .Outputs({"weight"})
    .SetKernelFn(KERNEL(Pack::run))
    .SetInferShapeFn(SHAPES(Pack::shapes))
    .SetInferDtypeFn(DTYPES(Pack::dtypes));

PD_BUILD_OP(paddle_tune_unpack_int4)
    .Inputs({"weight"})
    .Outputs({"q"})
    .SetKernelFn(KERNEL(Unpack::run))
    .SetInferShapeFn(SHAPES(Unpack::shapes))
    .SetInferDtypeFn(DTYPES(Unpack::dtypes));

PD_BUILD_OP(paddle_tune_quantize_fp8)
    .Inputs({"x"})
    .Attrs({"groupsize: int"})
    .Outputs({"out", "scales"})
    .SetKernelFn(KERNEL(quantize_activations))
    .SetInferShapeFn(SHAPES(quantize_activations_shapes))
    .SetInferDtypeFn(DTYPES(quantize_activations_dtypes));

PD_BUILD_OP(paddle_tune_fp8int4_gemm)
    .Inputs({"x", "weight", "scale", paddle::Optional("zero_points"), paddle::Optional("bias"),
             paddle::Optional("x_scale")})
    .Attrs({"groupsize: int", "out_dtype: std::string", "out_scale: float", "fast_accum: bool",
            "config: std::string", "float16_bits: bool"})
    .Outputs({"out"})
    .SetKernelFn(KERNEL(fp8int4_gemm))
    .SetInferShapeFn(SHAPES(fp8int4_gemm_shapes))
    .SetInferDtypeFn(DTYPES(fp8int4_gemm_dtypes));

PD_BUILD_OP(paddle_tune_fp8_block_gemm)
    .Inputs({"lhs", "lhs_scales", "rhs", "rhs_scales", "out", paddle::Optional("routing")})
    .Attrs({"layout: int", "expected_m: int64_t", "config: std::string",
            "scales_shape: std::vector<int64_t>", "scales_strides: std::vector<int64_t>"})
    .Outputs({"result"})
    .SetInplaceMap({{"out", "result"}})
    .SetKernelFn(KERNEL(fp8_block_gemm));

PD_BUILD_OP(paddle_tune_matmul)
    .Inputs({"a", "b", paddle::Optional("bias")})
    .Attrs({"transposed: bool", "tf32: bool", "config: std::string"})
    .Outputs({"out"})
    .SetKernelFn(KERNEL(matmul_gemm))
    .SetInferShapeFn(SHAPES(product_shapes))
    .SetInferDtypeFn(DTYPES(product_dtypes));

PD_BUILD_OP(paddle_tune_mixed_mm)
    .Inputs({"a", "b", paddle::Optional("scale")})
    .Attrs({"transposed: bool", "config: std::string"})
    .Outputs({"out"})
    .SetKernelFn(KERNEL(mixed_gemm))
    .SetInferShapeFn(SHAPES(product_shapes))
    .SetInferDtypeFn(DTYPES(product_dtypes));

PD_BUILD_OP(paddle_tune_gather_rows)
    .Inputs({"x", "index"})
    .Attrs({"config: std::string"})
    .Outputs({"out"})
    .SetKernelFn(KERNEL(gather))
    .SetInferShapeFn(SHAPES(gather_shapes))
    .SetInferDtypeFn(DTYPES(gather_dtypes));
