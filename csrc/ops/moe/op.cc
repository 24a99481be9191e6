// out[t] = sum_j topk_weights[t,j] * down_e(swiglu(gate_up_e(x[t]))), with e = topk_ids[t,j].
// It has no key: its GEMMs look up the cells of the grouped ops.
#include "ops/quantize_fp8/op.h"

#include "ops/moe/experts.h"
#include "ops/moe/plan.h"
#include "ops/moe/steps.h"

namespace paddle_tune::moe {
namespace {

using four_bit::Format;
using quantize_fp8::run_on;

struct Operands : quantize_fp8::Swiglu {
  Tensor x;             // [T,H]: float16 or bfloat16
  Tensor topk_ids;      // [T,k]: int32 or int64
  Tensor topk_weights;  // [T,k]: float32, float16 or bfloat16
  Tensor gate_up, gate_up_scale, down, down_scale;
  std::optional<Tensor> gate_up_zero_points, down_zero_points;
  std::optional<Tensor> gate_up_table_offsets, down_table_offsets;
  std::optional<Tensor> gate_up_bias, down_bias;
  int groupsize = -1;  // Of int4 weights.
  Tensor out;          // Like x.
};

constexpr four_bit::Names kGateUp = {"gate_up", "gate_up_scale", "gate_up_table_offsets",
                                     "gate_up_zero_points", "gate_up_bias"};
constexpr four_bit::Names kDown = {"down", "down_scale", "down_table_offsets", "down_zero_points",
                                   "down_bias"};

Shape output_shape(const Operands& it) {
  check_rank("x", it.x.shape, 2, "[T, H]");
  check_rank("topk_ids", it.topk_ids.shape, 2, "[T, top_k]");
  check_shape("topk_ids", it.topk_ids.shape, {it.x.shape[0], it.topk_ids.shape[1]}, "[T, top_k]");
  check_shape("topk_weights", it.topk_weights.shape, it.topk_ids.shape, "that of topk_ids");
  return it.x.shape;
}

Placement check_tokens(const Operands& it) {
  check_dtype("x", it.x, {DType::kFloat16, DType::kBFloat16});
  check_dtype("out, which follows x,", it.out, {it.x.dtype});
  check_dtype("topk_ids", it.topk_ids, {DType::kInt32, DType::kInt64});
  check_floating("topk_weights", it.topk_weights);
  check_shape("out", it.out.shape, output_shape(it), "that of x");
  if (it.gate_up.shape.rank() == 3 && it.gate_up.shape[0] == 0) {
    fail("gate_up has shape ", it.gate_up.shape, ", but must hold at least one expert");
  }
  const Placement placement("gate_up", it.gate_up.device);
  placement.check_vectors("x", it.x);
  placement.check_vectors("out", it.out);
  placement.check_dense("topk_ids", it.topk_ids);
  placement.check_dense("topk_weights", it.topk_weights);
  return placement;
}

// The other formats have one size of scale group, which the caller may state or leave out.
int int4_groupsize(const Operands& it) {
  const bool is_fp8 = it.gate_up.dtype == DType::kFloat8E4M3;
  if (!is_fp8 && !it.gate_up_table_offsets) return it.groupsize;
  if (it.groupsize != -1 && it.groupsize != 0 && it.groupsize != (is_fp8 ? 128 : 32)) {
    fail("groupsize is ", it.groupsize, ", but ", is_fp8 ? "block-scaled fp8" : "MXFP4",
         " weights have their own; leave it out");
  }
  return -1;
}

struct Layer {
  std::unique_ptr<Experts> gate_up, down;
};

Layer checked_layer(const Operands& it, const Placement& placement) {
  check_dtype("gate_up", it.gate_up, {DType::kInt8, DType::kFloat8E4M3});
  check_dtype("down, which follows gate_up,", it.down, {it.gate_up.dtype});
  if (it.gate_up_table_offsets.has_value() != it.down_table_offsets.has_value()) {
    fail("only one of gate_up and down has table offsets, but both must be MXFP4, or neither");
  }
  const Format format = it.gate_up_table_offsets ? Format::kMxfp4 : Format::kInt4;
  const int groupsize = int4_groupsize(it);
  Layer layer{
      Experts::checked({it.gate_up, it.gate_up_scale, it.gate_up_table_offsets.value_or(Tensor{}),
                        it.gate_up_zero_points, it.gate_up_bias, groupsize},
                       {format, gemm::RowLayout::kOffsets, kGateUp}, placement),
      Experts::checked({it.down, it.down_scale, it.down_table_offsets.value_or(Tensor{}),
                        it.down_zero_points, it.down_bias, groupsize},
                       {format, gemm::RowLayout::kOffsets, kDown}, placement)};
  const Experts &gate_up = *layer.gate_up, &down = *layer.down;
  if (gate_up.k != it.x.shape[1]) {
    fail("x has shape ", it.x.shape, ", but must be [T, H] with H=", gate_up.k,
         ", the K of gate_up");
  }
  if (down.count != gate_up.count || down.n != gate_up.k || 2 * down.k != gate_up.n) {
    fail("down has ", down.count, " experts of N=", down.n, " and K=", down.k, ", but must have ",
         gate_up.count, " of N=", gate_up.k, " and K=", gate_up.n / 2,
         ", since gate_up has N=2I=", gate_up.n, " and K=H=", gate_up.k);
  }
  return layer;
}

// Of the rows from `first` on.
void* rows_of(const Tensor& matrix, int64_t first) {
  return static_cast<char*>(matrix.data) + first * matrix.shape[1] * size_of(matrix.dtype);
}

// steps.h says why nothing may come between these launches.
void run_chunk(const Operands& it, const Layer& layer, int64_t first, int tokens, const Plan& plan,
               char* memory, const DeviceInfo& device, Stream stream) {
  Scatter scatter;
  scatter.tokens = tokens;
  scatter.top_k = it.topk_ids.shape[1];
  scatter.experts = layer.gate_up->count;
  scatter.hidden = layer.gate_up->k;
  scatter.groupsize = layer.gate_up->x_groupsize;
  scatter.dtype = it.x.dtype;
  scatter.id_dtype = it.topk_ids.dtype;
  scatter.x = rows_of(it.x, first);
  scatter.ids = rows_of(it.topk_ids, first);
  scatter.rows = reinterpret_cast<int32_t*>(memory + plan.rows);
  scatter.ends = reinterpret_cast<int32_t*>(memory + plan.ends);
  scatter.out = memory + plan.scattered;
  scatter.scales = reinterpret_cast<float*>(memory + plan.scattered_scales);
  const int choices = tokens * scatter.top_k;

  quantize_fp8::Args swiglu;
  swiglu.m = choices;
  swiglu.k = layer.down->k;
  swiglu.groupsize = layer.down->x_groupsize;
  swiglu.x = memory + plan.gate_up_out;
  swiglu.out = memory + plan.activations;
  swiglu.scales = reinterpret_cast<float*>(memory + plan.activation_scales);
  swiglu.swiglu = true;
  swiglu.activation = it;
  swiglu.real_rows = scatter.ends + scatter.experts - 1;

  Combine combine;
  combine.tokens = tokens;
  combine.top_k = scatter.top_k;
  combine.hidden = scatter.hidden;
  combine.weight_dtype = it.topk_weights.dtype;
  combine.dtype = it.out.dtype;
  combine.rows = scatter.rows;
  combine.weights = rows_of(it.topk_weights, first);
  combine.values = memory + plan.down_out;
  combine.out = rows_of(it.out, first);

  run_on(device, stream, scatter);
  layer.gate_up->multiply(
      {choices, scatter.ends, scatter.out, scatter.scales, memory + plan.gate_up_out});
  run_on(device, stream, swiglu);
  layer.down->multiply({choices, scatter.ends, swiglu.out, swiglu.scales, memory + plan.down_out});
  run_on(device, stream, combine);
}

void run(const Operands& it, const CallOptions& options) {
  const Placement placement = check_tokens(it);
  quantize_fp8::check_activation(it);
  const DeviceInfo& device = device_info(it.gate_up.device);
  Workspace workspace(device.index, options);  // Outlives the layer's launchers.
  const Layer layer = checked_layer(it, placement);
  const int64_t tokens = it.x.shape[0], top_k = it.topk_ids.shape[1];
  if (tokens == 0) return;

  const int64_t step = chunk_tokens(tokens, top_k);
  const Plan plan(step * top_k, layer.gate_up->k, layer.down->k, layer.down->count);
  const Workspace::Part part = workspace.reserve(plan.bytes);
  layer.gate_up->prepare(step * top_k, device.index, options, workspace);
  layer.down->prepare(step * top_k, device.index, options, workspace);
  for (int64_t first = 0; first < tokens; first += step) {
    run_chunk(it, layer, first, std::min(step, tokens - first), plan, workspace.data<char>(part),
              device, options.stream);
  }
}

const Schema::Registration schema = quantize_fp8::with_activation(
    Describe<Operands>("moe", run)
        .input("x", &Operands::x)
        .input("topk_ids", &Operands::topk_ids)
        .input("topk_weights", &Operands::topk_weights)
        .input(kGateUp.weight, &Operands::gate_up)
        .input(kGateUp.scale, &Operands::gate_up_scale)
        .input(kDown.weight, &Operands::down)
        .input(kDown.scale, &Operands::down_scale)
        .output("out", &Operands::out, output_shape, &Operands::x)
        .input(kGateUp.zero_points, &Operands::gate_up_zero_points)
        .input(kDown.zero_points, &Operands::down_zero_points)
        .input(kGateUp.table_offsets, &Operands::gate_up_table_offsets)
        .input(kDown.table_offsets, &Operands::down_table_offsets)
        .input(kGateUp.bias, &Operands::gate_up_bias)
        .input(kDown.bias, &Operands::down_bias)
        .attribute("groupsize", &Operands::groupsize)
        .looks_up_configs());

}  // namespace
}  // namespace paddle_tune::moe
