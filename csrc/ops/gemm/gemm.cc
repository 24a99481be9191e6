#include "ops/gemm/gemm.h"

#include <cmath>

#include "gemm/formats/atom.h"
#include "ops/moe/steps.h"

namespace paddle_tune::gemm {
namespace {

mixed_input::Problem mixed_problem(const Gemm& gemm, int64_t m, int64_t rows) {
  const CheckedWeight& weight = gemm.weight;
  auto problem = weight.variant.problem<mixed_input::Problem>(m, weight.n, weight.k);
  problem.x_dtype = gemm.x_dtype;
  if (problem.layout != RowLayout::kDense) problem.rows = rows;
  return problem;
}

// A power of two above any sum of a narrowed float16 row, before the channel's scale.
float largest_unscaled_sum(const CheckedWeight& weight) {
  const float element = weight.variant.packing->bits() == 8 ? 128 : 16;
  const float group_scale = weight.variant.groupsize ? 2 * mixed_input::kLargestGroupScale : 1;
  const float product = quantize_fp8::kLargestInFloat16Row * element * group_scale;
  return std::ldexp(product, std::ilogb(2.0 * weight.k - 1));
}

}  // namespace

Gemm::Gemm(const CheckedWeight& weight, int64_t rows, int64_t expected_m, DType x_dtype,
           Context& context)
    : weight(weight),
      x_dtype(weight.variant.packing->takes_fp8 ? DType::kFloat8E4M3 : x_dtype),
      context_(context),
      m_(key_m(weight.variant.layout, rows, weight.variant.experts, expected_m)),
      all_rows_(rows * (weight.variant.layout == RowLayout::kMasked ? weight.variant.experts : 1)) {
  const Variant& variant = weight.variant;
  if (variant.packing->format) {
    mixed_.emplace(mixed_problem(*this, m_, all_rows_), context.device.index, context.options,
                   &context.workspace);
  } else {
    block_.emplace(variant.problem<block_scaled::Problem>(m_, weight.n, weight.k),
                   context.device.index, context.options, &context.workspace);
  }
}

quantize_fp8::Args Gemm::narrowing(const Routing& routing) const {
  quantize_fp8::Args step;
  step.m = routing.all_rows();
  step.k = weight.k;
  step.groupsize = block_ ? block_scaled::kBlock : 0;
  step.out_dtype = x_dtype;
  step.routing = routing;
  return step;
}

size_t Gemm::scale_bytes(int64_t rows) const {
  if (x_dtype == DType::kBFloat16) return 0;
  return rows * (block_ ? ceil_div(weight.k, block_scaled::kBlock) : 1) * sizeof(float);
}

Rows Gemm::narrow(const Tensor& x, const Routing& routing, void* out, float* scales) {
  quantize_fp8::Args step = narrowing(routing);
  step.x = x.data;
  step.dtype = x.dtype;
  step.out = out;
  step.scales = scales;
  context_.run(step);
  return {out, scales};
}

bool Gemm::finishes(DType out_dtype) const {
  if (block_ && weight.weight.bias) return false;
  if (context_.device.index == kCpu || out_dtype == inner_dtype()) return true;
  if (x_dtype != DType::kFloat8E4M3) return false;
  return out_dtype == DType::kFloat16 || (mixed_ && weight.variant.layout == RowLayout::kDense);
}

DType Gemm::unfinished_dtype(DType out_dtype) const {
  if (context_.device.index == kCpu) return DType::kFloat32;
  return block_ && out_dtype == DType::kFloat16 ? out_dtype : inner_dtype();
}

void Gemm::multiply(const Rows& x, const Routing& routing, void* out, DType out_dtype, void* sums) {
  if (finishes(out_dtype)) return launch(x, routing, out, out_dtype);
  launch(x, routing, sums, unfinished_dtype(out_dtype), pending_bias());
  moe::Combine finish;
  finish.tokens = routing.all_rows();
  finish.top_k = 1;
  finish.hidden = weight.n;
  finish.values = sums;
  finish.value_dtype = unfinished_dtype(out_dtype);
  finish.out = out;
  finish.dtype = out_dtype;
  finish.pending = pending_bias();
  finish.routing = routing;
  context_.run(finish);
}

quantize_fp8::Pending Gemm::multiply_inside(const Rows& x, Routing routing, void* sums,
                                            bool leaves_bias) {
  routing.zeroes_unused_rows = false;
  // Without their scales, float16 sums are in range however large or small x and the weights are.
  // The bias must then wait too.
  const bool leaves_scales = x_dtype == DType::kFloat16;
  quantize_fp8::Pending pending;
  if (block_ || leaves_scales || leaves_bias) pending = pending_bias();
  if (leaves_scales) {
    pending.channel_scales = static_cast<const float*>(weight.matrix().scale);
    pending.row_scales = x.scales;
    pending.factor = largest_unscaled_sum(weight) / 0x1p15f;
  }
  launch(x, routing, sums, inner_dtype(), pending);
  return pending;
}

void Gemm::fuse([[maybe_unused]] Fusion wanted, const Activation& activation) {
  activation_ = activation;
#ifdef PADDLE_TUNE_CUDA
  const Config& config = mixed_ ? mixed_->config() : block_->config();
  if (config.kernel != mixed_input::wgmma_family().kernel()) return;
  wanted.sorts &= !getenv("PT_SORT");  // DEV
  if (mixed_) {
    fusion_ = wgmma_fusion(config, mixed_problem(*this, m_, all_rows_), wanted, context_.device);
  } else {
    wanted.activates &= !weight.weight.bias;
    const auto problem = weight.variant.problem<block_scaled::Problem>(m_, weight.n, weight.k);
    fusion_ = wgmma_fusion(config, problem, wanted, activation, context_.device);
  }
#endif
}

void Gemm::multiply_and_activate(const Rows& x, Routing routing, void* out, float* out_scales) {
  routing.zeroes_unused_rows = false;
  launch(x, routing, out, DType::kBFloat16, {}, out_scales);
}

quantize_fp8::Pending Gemm::pending_bias() const {
  const std::optional<Tensor>& bias = weight.weight.bias;
  return bias ? quantize_fp8::Pending{bias->data, bias->dtype} : quantize_fp8::Pending{};
}

void Gemm::launch(const Rows& x, const Routing& routing, void* out, DType out_dtype,
                  const quantize_fp8::Pending& pending, float* out_scales) {
  const Matrix matrix = weight.matrix();
  const auto launch_with = [&](auto& args, const auto& launcher) {
    args.out = out;
    args.out_dtype = out_dtype;
    args.routing_stride = routing.stride;
    args.offsets_start_with_zero = routing.starts_with_zero;
    args.zeroes_unused_rows = routing.zeroes_unused_rows;
    launcher.launch(args);
  };
  if (block_) {
    const int64_t blocks = matrix.groups(),
                  each = routing.layout == RowLayout::kMasked ? routing.rows : 0;
    const Shape strides =
        x.scale_strides.rank() ? x.scale_strides : Shape{each * blocks, blocks, 1};
    block_scaled::Args args{weight.variant.problem<block_scaled::Problem>(m_, weight.n, weight.k)};
    args.rows = routing.rows;
    args.lhs = x.data;
    args.lhs_scales = x.scales;
    args.scale_expert_stride = strides[0];
    args.scale_row_stride = strides[1];
    args.scale_block_stride = strides[2];
    args.rhs = matrix.codes;
    args.rhs_scales = static_cast<const float*>(matrix.scale);
    args.routing = routing.values;
    if (fusion_.activates) args.activation = activation_;
    if (fusion_.gathers) args.sources = x.choices->sources;
    args.out_scales = out_scales;
    return launch_with(args, *block_);
  }
  mixed_input::Args args{mixed_problem(*this, m_, routing.all_rows())};
  args.x = x.data;
  args.x_scale = pending.row_scales ? nullptr : x.scales;
  args.weight = matrix.codes;
  args.scale = pending.channel_scales ? nullptr : matrix.scale;
  args.scale_dtype = matrix.scale_dtype;
  args.decode_scales = matrix.group_scales;
  args.zero_points = matrix.zero_points;
  if (!pending.bias) {
    args.bias = pending_bias().bias;
    args.bias_dtype = pending_bias().bias_dtype;
  }
  args.out_scale = out_scale / pending.factor;
  args.routing_values = routing.values;
  args.fusion = fusion_;
  args.activation = activation_;
  if (fusion_.gathers) args.choices = *x.choices;
  args.workspace = mixed_->workspace();
  launch_with(args, *mixed_);
}

}  // namespace paddle_tune::gemm
