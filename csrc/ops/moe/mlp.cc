// quantized_mlp: out = down(activation(gate_up(x))), dense or on rows that are sorted by expert.
#include "ops/moe/mlp.h"

#include "ops/gemm/batch.h"

namespace paddle_tune::moe {

using namespace gemm;

static Gate gate_named(const std::string& name) {
  if (name == "silu") return Gate::kSilu;
  if (name == "gelu") return Gate::kGelu;
  if (name != "gelu_tanh") fail("gate is '", name, "', but must be silu, gelu or gelu_tanh");
  return Gate::kGeluTanh;
}

static const Weight& with_experts(const Weight& weight, const Names& names) {
  const Shape& codes = weight.codes.shape;
  if (codes.rank() % 2 == 0 || codes[0] != 0) return weight;
  fail(names.codes, " has shape ", codes, ", but must hold at least one expert");
}

MlpWeights::MlpWeights(const MlpOperands& it, RowLayout layout)
    : gate_up(with_experts(it.gate_up, it.gate_up_names), it.gate_up_names, layout),
      down(it.down, it.down_names, layout),
      activation(it) {
  activation.gate = gate_named(it.gate_name);
  const int experts = gate_up.variant.experts;
  if (!Shape{down.variant.experts, down.n, down.k}.matches(
          {experts, gate_up.k, blocks_in(gate_up.n, 2)})) {
    const auto count = [&](int experts) {
      return layout == RowLayout::kDense ? "" : concat(experts, " experts of ");
    };
    fail("down has ", count(down.variant.experts), "N=", down.n, " and K=", down.k,
         ", but must have ", count(experts), "N=", gate_up.k, " and K=", gate_up.n / 2,
         ", since gate_up has N=2I=", gate_up.n, " and K=H=", gate_up.k);
  }
}

Placement MlpWeights::check_tensors() const {
  quantize_fp8::check_activation(activation);
  const Placement placement(gate_up.names.codes, gate_up.weight.codes.device);
  for (const CheckedWeight* weight : {&gate_up, &down}) {
    weight->check_dtypes();
    weight->check_placement(placement);
  }
  return placement;
}

Mlp::Mlp(const MlpWeights& weights, int64_t rows, int64_t expected_m, DType x_dtype,
         bool may_gather, Context& context)
    : gate_up(weights.gate_up, rows, expected_m, x_dtype, context),
      down(weights.down, rows, expected_m, gate_up.inner_dtype(), context),
      activation_(weights.activation),
      context_(context) {
  // A kernel stores the kind of x that it reads.
  const bool is_same_x = gate_up.x_dtype == down.x_dtype &&
                         gate_up.narrowing({}).groupsize == down.narrowing({}).groupsize;
  gate_up.fuse({is_same_x, may_gather, may_gather}, activation_);
  hidden_ = context.workspace.reserve(down.all_rows() * weights.down.k * size_of(down.x_dtype));
  hidden_scales_ = context.workspace.reserve(down.scale_bytes(down.all_rows()));
}

void Mlp::reserve(int64_t x_rows, size_t sum_bytes) {
  const auto aligned = [](size_t bytes) { return round_up(bytes, Workspace::kAlignment); };
  const Fusion& fusion = gate_up.fusion();
  const int64_t rows = gate_up.all_rows();
  sources_ = x_rows * gate_up.weight.k * size_of(gate_up.x_dtype);
  x_scales_ = aligned(sources_ + (fusion.gathers ? rows * sizeof(int32_t) : 0));
  sums_ = x_scales_ + aligned(x_rows ? gate_up.scale_bytes(rows) : 0);
  const size_t own_sums =
      fusion.activates ? 0 : rows * gate_up.weight.n * size_of(gate_up.inner_dtype());
  shared_ = context_.workspace.reserve(std::max(sums_ + own_sums, sum_bytes));
}

Rows Mlp::activate(const Rows& x, const Routing& routing) {
  void* const hidden = context_.workspace.data(hidden_);
  float* const scales = context_.workspace.data<float>(hidden_scales_);
  if (gate_up.fusion().activates) {
    gate_up.multiply_and_activate(x, routing, hidden, scales);
    return {hidden, scales};
  }
  quantize_fp8::Args step = down.narrowing(routing);
  step.pending = gate_up.multiply_inside(x, routing, at(sums_));
  step.x = at(sums_);
  step.dtype = gate_up.inner_dtype();
  step.gated = true;
  step.activation = activation_;
  step.out = hidden;
  step.scales = scales;
  context_.run(step);
  return {hidden, scales};
}

namespace {

struct Operands : MlpOperands, Batch {};

Shape output_shape(const Operands& it) { return it.x.shape; }

void run(const Operands& it, const CallOptions& options) {
  const MlpWeights weights(it, layout_named(it.layout));
  check_floating("out", it.out);
  it.check_dtypes(weights.gate_up);
  it.check_shapes(weights.gate_up);
  check_shape("out", it.out.shape, it.x.shape, "that of x");
  const Placement placement = weights.check_tensors();
  const Routing routing = it.checked_routing(weights.gate_up, placement);
  placement.check_vectors("out", it.out);
  if (it.out.shape.elements() == 0) return;

  const bool takes_fp8 = weights.gate_up.variant.packing->takes_fp8;
  const bool narrows = it.x.dtype != (takes_fp8 ? DType::kFloat8E4M3 : DType::kBFloat16);
  Context context(it.out.device, options);
  Mlp mlp(weights, routing.rows, it.expected_m, it.x.dtype, false, context);
  const int64_t sums = mlp.down.finishes(it.out.dtype) ? 0 : it.out.shape.elements();
  mlp.reserve(narrows ? routing.all_rows() : 0,
              sums * size_of(mlp.down.unfinished_dtype(it.out.dtype)));
  Rows rows{it.x.data, it.x_scale ? static_cast<const float*>(it.x_scale->data) : nullptr};
  if (narrows) rows = mlp.gate_up.narrow(it.x, routing, mlp.x(), mlp.x_scales());
  mlp.down.multiply(mlp.activate(rows, routing), routing, it.out.data, it.out.dtype,
                    mlp.down_sums());
}

Describe<Operands> describe() {
  Describe<Operands> op("quantized_mlp", run);
  describe_weights(op.input("x", &Operands::x));
  op.input("x_scale", &Operands::x_scale)
      .input("routing", &Operands::routing)
      .attribute("layout", &Operands::layout)
      .attribute("expected_m", &Operands::expected_m);
  return describe_output(op, output_shape);
}

const Schema::Registration schema = describe();

}  // namespace
}  // namespace paddle_tune::moe
