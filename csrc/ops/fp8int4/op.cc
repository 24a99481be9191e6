#include "ops/fp8int4/op.h"

#include <cmath>

#include "core/checks.h"
#include "core/dispatch.h"
#include "gemm/mixed_input.h"
#include "ops/fp8int4/weights.h"

namespace paddle_tune::fp8int4 {
namespace {

using namespace gemm::mixed_input;

struct Op {
  using Problem = gemm::mixed_input::Problem;
  using Args = gemm::mixed_input::Args;

  static const std::vector<const Family*>& families() {
    static const std::vector<const Family*> all = {
        &cpu_family(),
#ifdef PADDLE_TUNE_CUDA
        &wgmma_family(),
        &mma_family(),
#endif
    };
    return all;
  }

  static void check_device(const DeviceInfo& device) { check_has_fp8(device); }

  static std::string name(const Problem& problem) {
    std::string text = "scaled_gemm_f8_i4_f16";
    if (problem.groupsize) text += ".g" + std::to_string(problem.groupsize);
    if (problem.zero_points) text += ".zeros";
    if (problem.fast_accum) text += ".fast";
    return text;
  }

  static std::string variant(const Problem& problem) { return name(problem); }
  static int groups(const Problem&) { return 1; }

  static int64_t name_id(const Problem& problem) {
    return problem.groupsize * 4 + problem.zero_points * 2 + problem.fast_accum;
  }

  static std::optional<Problem> parse(const Cell& cell) {
    for (const int groupsize : {0, 32, 64, 128}) {
      for (const bool option : {false, true}) {
        const bool grouped = groupsize != 0;
        const Problem problem{
            cell.m, cell.n, cell.k, groupsize, option && grouped, option && !grouped};
        if (name(problem) != cell.op) continue;
        check_n(cell.n);
        check_k(cell.k);
        return problem;
      }
    }
    return std::nullopt;
  }
};

const SearchSpace::Registration registration(Dispatcher<Op>::search_space);

Problem checked_variant(int groupsize, bool zero_points, bool fast_accum) {
  Problem problem;
  problem.groupsize = checked_groupsize(groupsize);
  if (zero_points && !problem.groupsize) {
    fail("zero_points came with groupsize=", groupsize, ", but need a groupsize of 32, 64 or 128");
  }
  problem.zero_points = zero_points;
  problem.fast_accum = fast_accum && !problem.groupsize;
  return problem;
}

void check_x_scale(const Shape& x_scale, const Shape& tokens) {
  if (x_scale.matches(tokens.with_last(1)) || x_scale.matches({tokens.elements()})) return;
  check_shape("x_scale", x_scale, tokens, "one value for each row of x");
}

void check_placement(const Operands& operands, const Tensor& out) {
  const Placement placement("weight", operands.weight);
  placement.check_vectors("x", operands.x);
  placement.check_vectors("scale", operands.scale);
  placement.check_vectors("out", out);
  if (operands.zero_points) placement.check_vectors("zero_points", *operands.zero_points);
  if (operands.bias) placement.check_vectors("bias", *operands.bias);
  if (operands.x_scale) placement.check_dense("x_scale", *operands.x_scale);
}

void check_dtypes(const Operands& operands, DType out_dtype) {
  check_dtype("x", operands.x, {DType::kFloat8E4M3});
  check_dtype("weight", operands.weight, {DType::kInt8});
  check_floating("scale", operands.scale);
  if (operands.zero_points) {
    check_dtype("zero_points, which follows scale,", *operands.zero_points, {operands.scale.dtype});
  }
  if (operands.bias) check_floating("bias", *operands.bias);
  if (operands.x_scale) check_dtype("x_scale", *operands.x_scale, {DType::kFloat32});
  check_dtype("out_dtype", out_dtype, {DType::kFloat16, DType::kBFloat16});
}

}  // namespace

Shape output_shape(const Operands& operands) {
  const Problem variant =
      checked_variant(operands.groupsize, operands.zero_points.has_value(), operands.fast_accum);
  const Shape& x = operands.x.shape;
  if (x.rank() == 0) fail("x has shape [], but must be [..., K]");
  const Shape k_by_n = unpacked_shape(operands.weight.shape);
  const Shape tokens = x.without_last();
  const int64_t k = k_by_n[0], n = k_by_n[1];
  if (!x.matches(tokens.with_last(k))) {
    fail("x has shape ", x, ", but must be [..., K] with K=", k,
         ", since weight is [N/2, K] = ", operands.weight.shape);
  }
  check_rows(tokens.elements(), "x");

  const Shape scales = scale_shape(k_by_n, variant.groupsize);
  if (!operands.scale.shape.matches(scales)) {
    fail("scale has shape ", operands.scale.shape, ", but with groupsize=", operands.groupsize,
         " it must be ", variant.groupsize ? "[ceil(K/groupsize), N] = " : "[N] = ", scales);
  }
  if (operands.zero_points) {
    check_shape("zero_points", operands.zero_points->shape, scales, "that of scale");
  }
  if (operands.bias) check_shape("bias", operands.bias->shape, {n}, "[N]");
  if (operands.x_scale) check_x_scale(operands.x_scale->shape, tokens);
  return tokens.with_last(n);
}

void gemm(const Operands& operands, const Tensor& out, const CallOptions& options) {
  check_dtype("out", out, {DType::kFloat16, DType::kBFloat16});
  check_dtypes(operands, out.dtype);
  check_shape("out", out.shape, output_shape(operands), "[..., N]");
  check_placement(operands, out);
  if (!std::isfinite(operands.out_scale)) {
    fail("out_scale is ", operands.out_scale, " in float32, but must be finite");
  }
  if (out.shape.elements() == 0) return;

  Args args;
  args.problem =
      checked_variant(operands.groupsize, operands.zero_points.has_value(), operands.fast_accum);
  args.problem.n = out.shape.back();
  args.problem.m = out.shape.elements() / args.problem.n;
  args.problem.k = operands.x.shape.back();
  args.x = operands.x.data;
  args.weight = operands.weight.data;
  args.scale = operands.scale.data;
  args.scale_dtype = operands.scale.dtype;
  if (operands.zero_points) args.zero_points = operands.zero_points->data;
  if (operands.bias) {
    args.bias = operands.bias->data;
    args.bias_dtype = operands.bias->dtype;
  }
  if (operands.x_scale) args.x_scale = static_cast<const float*>(operands.x_scale->data);
  args.out = out.data;
  args.out_dtype = out.dtype;
  args.out_scale = operands.out_scale;

  const Dispatcher<Op>::Launcher launcher(args.problem, out.device, options);
  args.workspace = launcher.workspace();
  launcher.launch(args);
}

std::string op_name(int groupsize, bool zero_points, bool fast_accum) {
  return Op::name(checked_variant(groupsize, zero_points, fast_accum));
}

}  // namespace paddle_tune::fp8int4
