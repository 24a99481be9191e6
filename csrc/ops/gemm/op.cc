// out = x_scale[m] * (x @ weight) + bias, for a weight in any packing, dense or grouped by expert.
// The GEMMs of fp8 x with 4-bit weights are the same op, with their packing and layout fixed.
#include <cmath>

#include "ops/gemm/batch.h"
#include "ops/gemm/gemm.h"

namespace paddle_tune::gemm {
namespace {

struct Operands : Batch {
  Weight weight;
  DType out_dtype = DType::kBFloat16;
  Tensor out;
  // Only fp8int4_gemm has these.
  float out_scale = 1;
  bool fast_accum = false;
  // FastDeploy tags float16 scales as bfloat16, and a static program has no way to retag a tensor.
  bool float16_bits = false;
};

Shape checked_out_shape(const Operands& it, const CheckedWeight& weight) {
  it.check_shapes(weight);
  return it.x.shape.without_last().with_last(weight.n);
}

Shape output_shape(const Operands& it, const Names& names) {
  return checked_out_shape(it, {it.weight, names, layout_named(it.layout)});
}

void run(const Operands& it, const Names& names, const CallOptions& options) {
  const Tensor& out = it.out;
  CheckedWeight weight(it.weight, names, layout_named(it.layout));
  weight.variant.fast_accum = it.fast_accum;
  weight.variant = weight.variant.checked();
  check_floating("out", out);
  it.check_dtypes(weight);
  if (!weight.variant.packing->takes_fp8) {
    check_dtype("out, which follows x,", out, {it.x.dtype, DType::kFloat32});
  }
  weight.check_dtypes();
  check_shape("out", out.shape, checked_out_shape(it, weight), "[..., N]");
  if (weight.variant.experts == 0) {  // The weights are then on no device.
    if (out.shape.elements() == 0) return;
    fail(names.codes, " has shape ", it.weight.codes.shape,
         ", but x has rows, so it needs an expert");
  }
  const Placement placement(names.codes, it.weight.codes.device);
  weight.check_placement(placement);
  const Routing routing = it.checked_routing(weight, placement);
  placement.check_vectors("out", out);
  if (!std::isfinite(it.out_scale)) {
    fail("out_scale is ", it.out_scale, " in float32, but must be finite");
  }
  if (out.shape.elements() == 0) return;

  Context context(out.device, options);
  Workspace& workspace = context.workspace;
  Gemm gemm(weight, routing.rows, it.expected_m, it.x.dtype, context);
  gemm.out_scale = it.out_scale;
  const bool quantizes = it.x.dtype != gemm.x_dtype;
  const auto bytes = workspace.reserve(quantizes ? it.x.shape.elements() : 0);
  const auto scales = workspace.reserve(quantizes ? gemm.scale_bytes(routing.all_rows()) : 0);
  const auto sums = workspace.reserve(
      gemm.finishes(out.dtype) ? 0
                               : out.shape.elements() * size_of(gemm.unfinished_dtype(out.dtype)));
  Rows rows{it.x.data, it.x_scale ? static_cast<const float*>(it.x_scale->data) : nullptr};
  if (quantizes) {
    rows = gemm.narrow(it.x, routing, workspace.data(bytes), workspace.data<float>(scales));
  }
  gemm.multiply(rows, routing, out.data, out.dtype, workspace.data(sums));
}

Describe<Operands> describe_generic() {
  Describe<Operands> op("quantized_gemm",
                        [](Operands& it, const CallOptions& options) { run(it, {}, options); });
  describe_tensors(op.input("x", &Operands::x), {}, &Operands::weight);
  op.output(
        "out", &Operands::out, [](const Operands& it) { return output_shape(it, {}); },
        &Operands::out_dtype)
      .input("bias", within(&Operands::weight, &Weight::bias))
      .input("x_scale", &Operands::x_scale)
      .input("routing", &Operands::routing);
  describe_attributes(op, {}, &Operands::weight);
  return op.attribute("layout", &Operands::layout)
      .attribute("expected_m", &Operands::expected_m)
      .dtype_choice("out_dtype", &Operands::out_dtype,
                    {DType::kBFloat16, DType::kFloat16, DType::kFloat32})
      .tuned();
}

// FastDeploy's own weights are flat. One that names its atoms came from us, with honest scales.
void retag_float16(Weight& weight) {
  if (weight.codes.shape.rank() != 2) return;
  for (Tensor* tensor : {&weight.scale, weight.zero_points ? &*weight.zero_points : nullptr}) {
    if (tensor && tensor->dtype == DType::kBFloat16) tensor->dtype = DType::kFloat16;
  }
}

// `tables` names the group scales of a packing that has one groupsize.
Describe<Operands> describe_fp8(const char* name, const char* packing, const std::string& layout,
                                const char* tables = nullptr, int groupsize = -1) {
  const Names names = {"weight", "scale", tables};
  Describe<Operands> op(name, [names](Operands& it, const CallOptions& options) {
    check_dtype("out", it.out, {DType::kFloat16, DType::kBFloat16});
    check_dtype("x", it.x, {DType::kFloat8E4M3});
    if (it.float16_bits) retag_float16(it.weight);
    run(it, names, options);
  });
  op.starting_with([=](Operands& it) {
    it.weight.packing = packing;
    it.weight.groupsize = groupsize;
    it.layout = layout;
  });
  const auto of_weight = [](auto member) { return within(&Operands::weight, member); };
  op.input("x", &Operands::x).input("weight", of_weight(&Weight::codes));
  if (tables) op.input(tables, required(of_weight(&Weight::group_scales)));
  op.input("scale", of_weight(&Weight::scale));
  if (layout != "dense")
    op.input(layout == "masked" ? "counts" : "offsets", required(&Operands::routing));
  op.output(
      "out", &Operands::out, [names](const Operands& it) { return output_shape(it, names); },
      &Operands::out_dtype);
  if (!tables) op.input("zero_points", of_weight(&Weight::zero_points));
  op.input("bias", of_weight(&Weight::bias)).input("x_scale", &Operands::x_scale);
  if (!tables) op.attribute("groupsize", of_weight(&Weight::groupsize));
  op.dtype_choice("out_dtype", &Operands::out_dtype, {DType::kBFloat16, DType::kFloat16});
  if (layout == "masked") op.attribute("expected_m", &Operands::expected_m);
  return op.tuned();
}

const Schema::Registration schemas[] = {
    describe_generic(),
    describe_fp8("fp8int4_gemm", "int4_fp8", "dense")
        .attribute("out_scale", &Operands::out_scale)
        .attribute("fast_accum", &Operands::fast_accum)
        .attribute("float16_bits", &Operands::float16_bits),
    describe_fp8("fp8int4_grouped_gemm", "int4_fp8", "offsets"),
    describe_fp8("fp8int4_grouped_gemm_masked", "int4_fp8", "masked"),
    describe_fp8("fp8int4_rounded_gemm", "int4_rounded", "dense", "tables", 128),
    describe_fp8("fp8fp4_gemm", "mxfp4_fp8", "dense", "table_offsets", 32),
    describe_fp8("fp8fp4_grouped_gemm", "mxfp4_fp8", "offsets", "table_offsets", 32),
    describe_fp8("fp8fp4_grouped_gemm_masked", "mxfp4_fp8", "masked", "table_offsets", 32),
};

}  // namespace
}  // namespace paddle_tune::gemm
