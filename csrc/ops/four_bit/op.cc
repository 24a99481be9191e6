// The GEMMs of fp8 x with 4-bit weights: int4, rounded int4 or MXFP4, dense or grouped by expert.
//
// out = out_scale * x_scale[m] * sum_k x[m,k] * (q[k,n] * scale + zero_points) + bias[n]
#include <cmath>

#include "core/schema.h"
#include "ops/four_bit/cells.h"
#include "ops/four_bit/weights.h"
#include "ops/routing.h"

namespace paddle_tune::four_bit {
namespace {

struct Operands : Weights {
  Tensor x;                       // e4m3 [...,K]; offsets: [R,K]; masked: [E,P,K]
  std::optional<Tensor> x_scale;  // float32 [...], [...,1] or flat
  Tensor routing;          // int32 or int64. Offsets: [E+1] from 0, or [E]. Counts: [E] or [E,1].
  int64_t expected_m = 0;  // Masked: a hint of an expert's rows.
  float out_scale = 1;
  bool fast_accum = false;  // Scale groups ignore it.
  // FastDeploy tags float16 scales as bfloat16, and a static program has no way to retag a tensor.
  bool float16_bits = false;
  DType out_dtype = DType::kBFloat16;
  Tensor out;
};

const char* routing_name(RowLayout layout) {
  return layout == RowLayout::kMasked ? "counts" : "offsets";
}

void read_as_float16(Tensor& tensor) {
  if (tensor.dtype == DType::kBFloat16) tensor.dtype = DType::kFloat16;
}

void check_x(const Operands& operands, const Problem& problem) {
  const Shape& x = operands.x.shape;
  if (problem.layout == RowLayout::kOffsets) check_rank("x", x, 2, "[R, K]");
  if (problem.layout == RowLayout::kMasked) {
    check_rank("x", x, 3, "[E, P, K]");
    check_shape("x", x, {problem.experts, x[1], problem.k}, "[E, P, K]");
  }
  if (x.rank() == 0) fail("x has shape [], but must be [..., K]");
  if (!x.matches(x.without_last().with_last(problem.k))) {
    fail("x has shape ", x, ", but must be [..., K] with K=", problem.k, ", since weight is ",
         problem.layout == RowLayout::kDense ? "[" : "[E, ", "N/2, K] = ", operands.weight.shape);
  }
  check_rows(x.without_last().elements(), "x");
}

void check_x_scale(const Shape& x_scale, const Shape& tokens) {
  if (x_scale.matches(tokens.with_last(1)) || x_scale.matches({tokens.elements()})) return;
  check_shape("x_scale", x_scale, tokens, "one value for each row of x");
}

void check_routing_shape(const Operands& operands, const Problem& problem) {
  const Shape& routing = operands.routing.shape;
  const int64_t experts = problem.experts;
  if (problem.layout == RowLayout::kMasked) {
    if (!routing.matches({experts, 1})) check_shape("counts", routing, {experts}, "[E, 1] or [E]");
    check_expected_m(operands.expected_m);
  } else if (!routing.matches({experts + 1})) {
    check_shape("offsets", routing, {experts}, "[E+1], starting with 0, or [E]");
  }
}

// Checks every input's shape.
Problem checked_problem(const Form& form, const Operands& operands) {
  Problem problem = form.checked_problem(operands);
  problem.fast_accum = operands.fast_accum;
  settle(problem);
  check_x(operands, problem);
  form.check_shapes(operands, problem);
  if (operands.x_scale) check_x_scale(operands.x_scale->shape, operands.x.shape.without_last());
  if (form.has_experts()) check_routing_shape(operands, problem);
  return problem;
}

void check_dtypes(const Form& form, const Operands& operands) {
  check_dtype("out", operands.out, {DType::kFloat16, DType::kBFloat16});
  check_dtype("x", operands.x, {DType::kFloat8E4M3});
  form.check_dtypes(operands);
  if (operands.x_scale) check_dtype("x_scale", *operands.x_scale, {DType::kFloat32});
  if (form.has_experts()) {
    check_dtype(routing_name(form.layout), operands.routing, {DType::kInt32, DType::kInt64});
  }
}

void check_placement(const Form& form, const Operands& operands) {
  const Placement placement("weight", operands.weight.device);
  form.check_placement(operands, placement);
  placement.check_vectors("x", operands.x);
  placement.check_vectors("out", operands.out);
  if (operands.x_scale) placement.check_dense("x_scale", *operands.x_scale);
  if (form.has_experts()) placement.check_dense(routing_name(form.layout), operands.routing);
}

// Only the CPU can read the values without waiting. A GPU stays in bounds whatever they are.
void route(const Operands& operands, Args& args) {
  const Tensor& routing = operands.routing;
  Problem& problem = args.problem;
  const int64_t rows = operands.x.shape[operands.x.shape.rank() - 2];
  problem.rows = operands.x.shape.without_last().elements();
  problem.m = key_m(problem.layout, rows, problem.experts, operands.expected_m);
  args.routing_stride = size_of(routing.dtype) / sizeof(int32_t);
  args.routing_values = static_cast<const int32_t*>(routing.data);
  const bool starts_with_zero = routing.shape[0] > problem.experts;
  if (starts_with_zero) args.routing_values += args.routing_stride;
  if (routing.device != kCpu) return;

  const int64_t first = routing.dtype == DType::kInt64 ? *static_cast<const int64_t*>(routing.data)
                                                       : *static_cast<const int32_t*>(routing.data);
  if (starts_with_zero && first != 0) {
    fail("offsets[0] is ", first, ", but ", routing.shape[0], " offsets for ", problem.experts,
         " experts must start with 0");
  }
  gemm::checked_expert_rows({problem.layout, problem.experts, static_cast<int>(rows),
                             args.routing_values, args.routing_stride},
                            routing_name(problem.layout));
}

template <class Op>
void launch(Args& args, int device, const CallOptions& options) {
  const typename Dispatcher<Op>::Launcher launcher(args.problem, device, options);
  args.workspace = launcher.workspace();
  launcher.launch(args);
}

void run(const Form& form, Operands& operands, const CallOptions& options) {
  const Tensor& out = operands.out;
  if (operands.float16_bits) read_as_float16(operands.scale);
  if (operands.float16_bits && operands.zero_points) read_as_float16(*operands.zero_points);
  check_dtypes(form, operands);
  Args args = args_of(operands, checked_problem(form, operands));
  const Shape tokens = operands.x.shape.without_last();
  check_shape("out", out.shape, tokens.with_last(args.problem.n), "[..., N]");
  if (args.problem.experts == 0) return;  // No row is real, and the weights are on no device.
  check_placement(form, operands);
  if (!std::isfinite(operands.out_scale)) {
    fail("out_scale is ", operands.out_scale, " in float32, but must be finite");
  }
  args.problem.m = tokens.elements();
  if (form.has_experts()) route(operands, args);
  if (out.shape.elements() == 0) return;

  args.x = operands.x.data;
  if (operands.x_scale) args.x_scale = static_cast<const float*>(operands.x_scale->data);
  args.out = out.data;
  args.out_dtype = out.dtype;
  args.out_scale = operands.out_scale;
  switch (form.format) {
    case Format::kInt4:
      if (form.has_experts()) return launch<GroupedInt4Op>(args, out.device, options);
      return launch<Int4Op>(args, out.device, options);
    case Format::kMxfp4:
      return launch<Mxfp4Op>(args, out.device, options);
    case Format::kRoundedInt4:
      return launch<RoundedInt4Op>(args, out.device, options);
    case Format::kInt8:
    case Format::kInt8Transposed:
      fail("8-bit weights go to mixed_mm");
  }
}

template <Format kFormat, RowLayout kLayout>
Shape output_shape(const Operands& operands) {
  const int64_t n = checked_problem({kFormat, kLayout}, operands).n;
  return operands.x.shape.without_last().with_last(n);
}

template <Format kFormat, RowLayout kLayout>
Describe<Operands> describe(const char* name) {
  Describe<Operands> op(name, [](Operands& operands, const CallOptions& options) {
    run({kFormat, kLayout}, operands, options);
  });
  op.input("x", &Operands::x).input("weight", &Operands::weight);
  const Form form{kFormat, kLayout};
  if (form.has_decode_scales()) op.input(form.decode_scales_name(), &Operands::decode_scales);
  op.input("scale", &Operands::scale);
  if (kLayout != RowLayout::kDense) op.input(routing_name(kLayout), &Operands::routing);
  op.output("out", &Operands::out, output_shape<kFormat, kLayout>, &Operands::out_dtype);
  if (kFormat == Format::kInt4) op.input("zero_points", &Operands::zero_points);
  op.input("bias", &Operands::bias).input("x_scale", &Operands::x_scale);
  if (kFormat == Format::kInt4) op.attribute("groupsize", &Operands::groupsize);
  op.dtype_choice("out_dtype", &Operands::out_dtype, {DType::kBFloat16, DType::kFloat16});
  if (kLayout == RowLayout::kMasked) op.attribute("expected_m", &Operands::expected_m);
  return op.tuned();
}

const Schema::Registration schemas[] = {
    describe<Format::kInt4, RowLayout::kDense>("fp8int4_gemm")
        .attribute("out_scale", &Operands::out_scale)
        .attribute("fast_accum", &Operands::fast_accum)
        .attribute("float16_bits", &Operands::float16_bits),
    describe<Format::kInt4, RowLayout::kOffsets>("fp8int4_grouped_gemm"),
    describe<Format::kInt4, RowLayout::kMasked>("fp8int4_grouped_gemm_masked"),
    describe<Format::kRoundedInt4, RowLayout::kDense>("fp8int4_rounded_gemm"),
    describe<Format::kMxfp4, RowLayout::kDense>("fp8fp4_gemm"),
    describe<Format::kMxfp4, RowLayout::kOffsets>("fp8fp4_grouped_gemm"),
    describe<Format::kMxfp4, RowLayout::kMasked>("fp8fp4_grouped_gemm_masked"),
};

}  // namespace
}  // namespace paddle_tune::four_bit
