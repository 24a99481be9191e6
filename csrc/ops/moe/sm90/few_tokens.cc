#include "ops/moe/sm90/few_tokens.h"

#include <utility>

#include "cuda/launch.h"
#include "gemm/formats/e2m1/layout.h"
#include "ops/moe/sm90/params.h"

namespace paddle_tune::moe {
namespace {

using namespace few_tokens;
using gemm::Format;

// The grouped GEMMs stream weights faster. With more than this for each multiprocessor to read,
// that makes up for their further launches.
constexpr int64_t kMostProcessorBytes = 1 << 20;

bool takes_fp8(const gemm::CheckedWeight& weight) { return weight.variant.packing->takes_fp8; }

bool has_loop(const gemm::CheckedWeight& weight) {
  const gemm::Packing& packing = *weight.variant.packing;
  if (!packing.takes_fp8) return packing.is_portable;
  return packing.format == Format::kInt4 || packing.format == Format::kMxfp4 ||
         packing.format == Format::kE4m3;
}

bool suits(const MlpWeights& weights, int64_t choices, const DeviceInfo& device) {
  if (device.compute_capability != 90 || choices > kMostChoices) return false;
  if (takes_fp8(weights.gate_up) != takes_fp8(weights.down)) return false;
  int64_t bytes = 0;
  for (const gemm::CheckedWeight* weight : {&weights.gate_up, &weights.down}) {
    if (!has_loop(*weight) || weight->k % (kStageK / 2)) return false;
    bytes += weight->n * weight->k * weight->variant.packing->bits() / 8;
  }
  return choices * bytes <= kMostProcessorBytes * device.processors;
}

Params with_gemm(Params p, const gemm::CheckedWeight& weight) {
  const gemm::Matrix matrix = weight.matrix();
  const std::optional<Tensor>& bias = weight.weight.bias;
  p.codes = static_cast<const char*>(matrix.codes);
  p.scale_dtype = matrix.scale_dtype;
  if (bias) p.bias = bias->data, p.bias_dtype = bias->dtype;
  p.format = *weight.variant.packing->format;
  p.n = weight.n;
  p.k = weight.k;
  p.groupsize = matrix.groupsize;
  const bool is_e2m1 = p.format == Format::kE2m1 || p.format == Format::kMxfp4;
  const int row_k = is_e2m1       ? gemm::mixed_input::e2m1::kScaleRowK
                    : p.groupsize ? p.groupsize
                                  : kStageK;
  p.group_rows = ceil_div(p.k, row_k);
  p.group_row_shift = __builtin_ctz(row_k);
  const auto bytes = [](const void* data) { return static_cast<const char*>(data); };
  if (weight.variant.packing->has_channel_scale(p.groupsize)) {
    p.channel_scales = bytes(matrix.scale);
    p.scales = {bytes(matrix.group_scales), is_e2m1 ? row_k / p.groupsize : 2};
    p.zero_points = {bytes(matrix.zero_points), 1};
  } else {
    const int scale_bytes = size_of(p.scale_dtype);
    p.scales = {bytes(matrix.scale), scale_bytes};
    p.zero_points = {bytes(matrix.zero_points), scale_bytes};
  }
  p.code_bytes = 2 * kStageK * weight_bits(p.format);
  p.strip_bytes = 2 * p.k * weight_bits(p.format);
  return p;
}

// Chooses a CTA's warps, and lays out its shared memory.
cuda::Grid plan(bool is_gate_up, Params& p, const DeviceInfo& device) {
  const int strips = is_gate_up ? 2 : 1, segments = is_gate_up ? 1 : p.choices;
  const int64_t ctas = p.n / (16 * strips) * (is_gate_up ? p.choices : 1);
  // The warps that keep a multiprocessor busy. Two strips give each of gate_up's more to overlap.
  const int wanted = is_gate_up ? 7 : 20, most = is_gate_up ? kMostGateUpWarps : kMostDownWarps;
  int warps = kMostRows;
  while (warps < most && ctas * warps < wanted * device.processors) warps *= 2;

  const int stages = ceil_div(p.k, kStageK), strip_floats = strips * 16 * sizeof(float);
  int bytes = warps * kStages * strips * p.code_bytes;
  const auto take = [&](int more) { return std::exchange(bytes, bytes + round_up(more, 128)); };
  for (GroupArray* array : {&p.scales, &p.zero_points}) {
    const int rows = array->data ? kStageK >> p.group_row_shift : 0;
    array->stage_bytes = rows * strips * 16 * array->channel_bytes;
    array->offset = take(segments * stages * array->stage_bytes);
  }
  take(kSpareBytes);
  p.x_pitch = 2 * kStageK * stages;
  p.x_offset = take((is_gate_up ? p.most_rows : p.choices) * p.x_pitch);
  p.channel_scales_offset = take(segments * strip_floats);
  p.sums_offset = take((segments + warps) * p.most_rows * strip_floats);
  p.weights_offset = take(kMostChoices * sizeof(float));
  p.row_scales_offset = take((kMostChoices + warps) * sizeof(float));
  return {ctas, 32 * warps, bytes};
}

}  // namespace

bool run_few_tokens(const MlpWeights& weights, const Tensor& x, const Tensor& topk_ids,
                    const Tensor& topk_weights, const Tensor& out, Context& context) {
  const DeviceInfo& device = context.device;
  if (!suits(weights, topk_ids.shape.elements(), device)) return false;
  Params layer = {};
  layer.x_dtype = x.dtype;
  layer.ids.values = static_cast<const int32_t*>(topk_ids.data);
  layer.ids.stride = size_of(topk_ids.dtype) / sizeof(int32_t);
  layer.weights = topk_weights.data;
  layer.weight_dtype = topk_weights.dtype;
  layer.out_dtype = out.dtype;
  layer.choices = topk_ids.shape.elements();
  layer.top_k = topk_ids.shape.back();
  layer.experts = weights.down.variant.experts;
  layer.activation = weights.activation;
  // Room for a busy expert's choices. Those of a busier one read its weights again, from L2.
  const int tokens = layer.choices / layer.top_k;
  layer.most_rows = tokens <= 2 ? tokens : 2 * layer.choices <= layer.experts ? 2 : kMostRows;
  Params gate_up = with_gemm(layer, weights.gate_up), down = with_gemm(layer, weights.down);
  const cuda::Grid first = plan(true, gate_up, device), second = plan(false, down, device);
  if (std::max(first.shared_bytes, second.shared_bytes) > device.shared_bytes_per_block) {
    return false;
  }

  Workspace& workspace = context.workspace;
  const DType dtype = takes_fp8(weights.down) ? DType::kFloat8E4M3 : x.dtype;
  const Kernels kernels = kernels_for(dtype);
  const bool is_float16 = dtype == DType::kFloat16;
  const int64_t values = layer.choices * down.k;
  const auto hidden =
      workspace.reserve(values * size_of(dtype == x.dtype ? dtype : DType::kFloat32));
  const auto unscaled = workspace.reserve(is_float16 ? values * sizeof(float) : 0);
  const auto row_scales = workspace.reserve(is_float16 ? layer.choices * sizeof(float) : 0);
  gate_up.x = static_cast<const char*>(x.data);
  gate_up.out = workspace.data(is_float16 ? unscaled : hidden);
  cuda::launch_kernel(kernels.gate_up, &gate_up, first, device, context.options.stream);
  if (is_float16) {
    quantize_fp8::Args narrowing;
    narrowing.m = layer.choices;
    narrowing.k = down.k;
    narrowing.dtype = DType::kFloat32;
    narrowing.out_dtype = DType::kFloat16;
    narrowing.x = gate_up.out;
    narrowing.out = workspace.data(hidden);
    down.row_scales = narrowing.scales = workspace.data<float>(row_scales);
    context.run(narrowing);
  }
  down.x = workspace.data<char>(hidden);
  down.out = out.data;
  cuda::launch_kernel(kernels.down, &down, second, device, context.options.stream);
  return true;
}

}  // namespace paddle_tune::moe
