// out[t] = sum_j topk_weights[t,j] * down_e(activation(gate_up_e(x[t]))), with e = topk_ids[t,j].
// It has no key: its GEMMs look up those of the grouped ops.
#include "ops/moe/op.h"

#include "gemm/sm90/mixed_input/group_sums.h"
#include "ops/moe/mlp.h"
#include "ops/moe/sm90/few_tokens.h"
#include "ops/moe/steps.h"

namespace paddle_tune::moe {
namespace {

using namespace gemm;

constexpr int kMostChunkChoices = 65536;

struct Operands : MlpOperands {
  Tensor x;             // [...,H]: float16 or bfloat16
  Tensor topk_ids;      // [...,k]: int32 or int64
  Tensor topk_weights;  // [...,k]: float32, float16 or bfloat16
};

Shape output_shape(const Operands& it) {
  const Shape &x = it.x.shape, &ids = it.topk_ids.shape;
  if (x.rank() == 0) fail("x has shape [], but must be [..., H]");
  check_rank("topk_ids", ids, x.rank(), "[..., top_k], with the tokens of x");
  check_shape("topk_ids", ids, x.without_last().with_last(ids.back()), "[..., top_k]");
  check_shape("topk_weights", it.topk_weights.shape, ids, "that of topk_ids");
  return x;
}

void check_tokens(const Operands& it, const MlpWeights& weights) {
  check_dtype("x", it.x, {DType::kFloat16, DType::kBFloat16});
  check_floating("out", it.out);
  check_dtype("topk_ids", it.topk_ids, {DType::kInt32, DType::kInt64});
  check_floating("topk_weights", it.topk_weights);
  check_shape("out", it.out.shape, output_shape(it), "that of x");
  if (weights.gate_up.k != it.x.shape.back()) {
    fail("x has shape ", it.x.shape, ", but must be [..., H] with H=", weights.gate_up.k,
         ", the K of gate_up");
  }
  const Placement placement = weights.check_tensors();
  placement.check_vectors("x", it.x);
  placement.check_vectors("out", it.out);
  placement.check_dense("topk_ids", it.topk_ids);
  placement.check_dense("topk_weights", it.topk_weights);
}

// Of the tokens from `first` on.
void* rows_of(const Tensor& tensor, int64_t first) {
  return static_cast<char*>(tensor.data) + first * tensor.shape.back() * size_of(tensor.dtype);
}

void run(const Operands& it, const CallOptions& options) {
  const MlpWeights weights(it, RowLayout::kOffsets);
  check_tokens(it, weights);
  const int64_t tokens = it.x.shape.without_last().elements(), top_k = it.topk_ids.shape.back();
  if (tokens == 0) return;

  const int64_t step = chunk_tokens(tokens, top_k), hidden = weights.gate_up.k;
  const int experts = weights.gate_up.variant.experts;
  Context context(it.out.device, options);
#ifdef PADDLE_TUNE_CUDA
  if (run_few_tokens(weights, it.x, it.topk_ids, it.topk_weights, it.out, context)) return;
#endif
  const auto rows = context.workspace.reserve(step * top_k * sizeof(int32_t));
  const auto ends = context.workspace.reserve(experts * sizeof(int32_t));
  // Narrowing copies a token once anyway.
  const bool narrows = weights.gate_up.variant.packing->takes_fp8 || it.x.dtype != DType::kBFloat16;
  Mlp mlp(weights, step * top_k, 0, it.x.dtype, !narrows || top_k > 1, context);
  const Fusion& fusion = mlp.gate_up.fusion();
  const int64_t x_rows = !fusion.gathers ? step * top_k : narrows ? step : 0;
  mlp.reserve(x_rows, step * top_k * hidden * size_of(mlp.down.inner_dtype()));

  Scatter scatter;
  Combine combine;
  combine.top_k = scatter.top_k = top_k;
  combine.hidden = scatter.hidden = hidden;
  combine.rows = scatter.rows = context.workspace.data<int32_t>(rows);
  scatter.experts = experts;
  scatter.groupsize = mlp.gate_up.narrowing({}).groupsize;
  scatter.dtype = it.x.dtype;
  scatter.out_dtype = mlp.gate_up.x_dtype;
  scatter.id_dtype = it.topk_ids.dtype;
  scatter.ends = context.workspace.data<int32_t>(ends);
  scatter.sources = mlp.sources();
  scatter.out = x_rows ? mlp.x() : nullptr;
  scatter.scales = mlp.x_scales();
  combine.weight_dtype = it.topk_weights.dtype;
  combine.id_stride = size_of(it.topk_ids.dtype) / sizeof(int32_t);
  combine.dtype = it.out.dtype;
  combine.value_dtype = mlp.down.inner_dtype();
  combine.values = mlp.down_sums();
  // A large bias would swallow a 16-bit product that a float32 output has room for.
  const bool leaves_bias = it.out.dtype == DType::kFloat32;
  for (int64_t first = 0; first < tokens; first += step) {
    combine.tokens = scatter.tokens = std::min(step, tokens - first);
    combine.routing = {RowLayout::kOffsets, experts, scatter.tokens * scatter.top_k, scatter.ends};
    scatter.x = rows_of(it.x, first);
    scatter.ids = rows_of(it.topk_ids, first);
    combine.ids = static_cast<const int32_t*>(scatter.ids);
    combine.weights = rows_of(it.topk_weights, first);
    combine.out = rows_of(it.out, first);
    // steps.h says why nothing may come between these launches.
    if (!fusion.sorts) context.run(scatter);
    const ExpertChoices choices{combine.ids,  combine.id_stride, scatter.top_k,
                                scatter.rows, scatter.ends,      scatter.sources};
    const Rows activations = mlp.activate(
        {x_rows ? scatter.out : scatter.x, scatter.scales, {}, &choices}, combine.routing);
    combine.pending =
        mlp.down.multiply_inside(activations, combine.routing, mlp.down_sums(), leaves_bias);
    context.run(combine);
  }
}

Describe<Operands> describe(const char* name, void (*run)(Operands&, const CallOptions&)) {
  return Describe<Operands>(name, run)
      .input("x", &Operands::x)
      .input("topk_ids", &Operands::topk_ids)
      .input("topk_weights", &Operands::topk_weights);
}

Describe<Operands> describe_generic() {
  auto op =
      describe("quantized_moe", [](Operands& it, const CallOptions& options) { run(it, options); });
  describe_weights(op);
  return describe_output(op, output_shape);
}

// `moe` takes weights for fp8 x, and tells their packing from their tensors.
void run_fp8(Operands& it, const CallOptions& options) {
  check_dtype("x", it.x, {DType::kFloat16, DType::kBFloat16});
  check_dtype("out, which follows x,", it.out, {it.x.dtype});
  check_dtype("gate_up", it.gate_up.codes, {DType::kInt8, DType::kFloat8E4M3});
  check_dtype("down, which follows gate_up,", it.down.codes, {it.gate_up.codes.dtype});
  if (it.gate_up.group_scales.has_value() != it.down.group_scales.has_value()) {
    fail("only one of gate_up and down has table offsets, but both must be MXFP4, or neither");
  }
  const Packing& packing = packing_named(it.gate_up.codes.dtype == DType::kFloat8E4M3 ? "fp8_block"
                                         : it.gate_up.group_scales                    ? "mxfp4_fp8"
                                                                                      : "int4_fp8");
  int& groupsize = it.gate_up.groupsize;
  if (packing.groupsizes.size() == 1 && (groupsize == -1 || groupsize == 0)) {
    groupsize = packing.groupsizes[0];
  }
  it.down.groupsize = groupsize;
  it.down.packing = it.gate_up.packing = packing.name;
  it.gate_up_names.codes = "gate_up";
  it.gate_up_names.group_scales = "gate_up_table_offsets";
  it.down_names.codes = "down";
  it.down_names.group_scales = "down_table_offsets";
  run(it, options);
}

Describe<Operands> describe_fp8() {
  const auto gate_up = [](auto member) { return within(&Operands::gate_up, member); };
  const auto down = [](auto member) { return within(&Operands::down, member); };
  return quantize_fp8::with_activation(
      describe("moe", run_fp8)
          .input("gate_up", gate_up(&Weight::codes))
          .input(kGateUp.scale, gate_up(&Weight::scale))
          .input("down", down(&Weight::codes))
          .input(kDown.scale, down(&Weight::scale))
          .output("out", &Operands::out, output_shape, &Operands::x)
          .input(kGateUp.zero_points, gate_up(&Weight::zero_points))
          .input(kDown.zero_points, down(&Weight::zero_points))
          .input("gate_up_table_offsets", gate_up(&Weight::group_scales))
          .input("down_table_offsets", down(&Weight::group_scales))
          .input(kGateUp.bias, gate_up(&Weight::bias))
          .input(kDown.bias, down(&Weight::bias))
          .attribute("groupsize", gate_up(&Weight::groupsize))
          .looks_up_configs());
}

const Schema::Registration schemas[] = {describe_generic(), describe_fp8()};

void check_count(const char* name, int64_t count, int64_t least, int64_t most = kLargestSize) {
  if (count >= least && count <= most) return;
  fail(name, " is ", count, ", but must be from ", least, " to ", most);
}

}  // namespace

int64_t chunk_tokens(int64_t tokens, int64_t top_k) {
  check_count("the count of tokens", tokens, 0);
  check_count("top_k", top_k, 1, kLargestTopK);
  return tokens ? ceil_div(tokens, ceil_div(tokens, kMostChunkChoices / top_k)) : 0;
}

size_t workspace_bytes(int64_t tokens, int64_t top_k, int64_t hidden, int64_t intermediate,
                       int64_t experts, int groupsize, bool zero_points) {
  check_count("hidden", hidden, 1);
  check_count("intermediate", intermediate, 1);
  check_count("experts", experts, 1);
  const int64_t choices = chunk_tokens(tokens, top_k) * top_k;
  if (choices == 0) return 0;
  const auto of_each = [&](size_t bytes) {
    return round_up(choices * bytes, Workspace::kAlignment);
  };
  const auto rows = [&](int64_t k) {
    return of_each(k) + of_each(ceil_div(k, block_scaled::kBlock) * sizeof(float));
  };
  size_t bytes = of_each(sizeof(int32_t)) +
                 round_up(experts * sizeof(int32_t), Workspace::kAlignment) + rows(intermediate) +
                 std::max(rows(hidden) + of_each(4 * intermediate), of_each(2 * hidden));
  groupsize = Variant{&packing_named("int4_fp8"), groupsize}.checked().groupsize;
  if (groupsize == 0 || !zero_points) return bytes;
  // Hopper's wide tiles keep the sums of x over each scale group.
  for (const int64_t k : {hidden, intermediate}) {
    bytes += of_each(mixed_input::group_sums_row_bytes(k, groupsize, DType::kFloat32));
  }
  return bytes;
}

}  // namespace paddle_tune::moe
