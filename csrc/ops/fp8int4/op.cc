// out = out_scale * x_scale[m] * sum_k x[m,k] * (q[k,n] * scale + zero_points) + bias[n]
#include <cmath>

#include "core/checks.h"
#include "core/dispatch.h"
#include "core/schema.h"
#include "gemm/mixed_input.h"
#include "ops/fp8int4/weights.h"

namespace paddle_tune::fp8int4 {
namespace {

using namespace gemm::mixed_input;

void settle(Problem& problem) {
  if (problem.zero_points && !problem.groupsize) {
    fail("zero_points came with one scale a channel, but need a groupsize of 32, 64 or 128");
  }
  problem.fast_accum &= !problem.groupsize;
}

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

  static Keys<Problem> keys() {
    return Keys<Problem>("fp8int4", "scaled_gemm_f8_i4_f16")
        .choice("groupsize", &Problem::groupsize,
                {{0, -1}, {0, 0}, {32, 32, ".g32"}, {64, 64, ".g64"}, {128, 128, ".g128"}})
        .flag("zero_points", &Problem::zero_points, ".zeros")
        .flag("fast_accum", &Problem::fast_accum, ".fast")
        .settled_by(settle);
  }

  static void check_sizes(const Problem& problem) {
    check_n(problem.n);
    check_k(problem.k);
  }
};

const Dispatcher<Op>::Registration cells;

struct Operands {
  Tensor x;                           // [...,K] e4m3
  Tensor weight;                      // [N/2,K] int8
  Tensor scale;                       // [N], or [ceil(K/groupsize),N]
  std::optional<Tensor> zero_points;  // Like scale; only with groups.
  std::optional<Tensor> bias;         // [N]
  std::optional<Tensor> x_scale;      // float32 [...], [...,1] or flat
  int groupsize = -1;                 // 32, 64, 128; -1 or 0 for one scale a channel.
  float out_scale = 1;
  bool fast_accum = false;  // Groups ignore it.
  // FastDeploy tags float16 scales as bfloat16, and a static program has no way to retag a tensor.
  bool float16_bits = false;
  DType out_dtype = DType::kBFloat16;
  Tensor out;
};

Problem checked_variant(const Operands& operands) {
  Problem problem;
  problem.groupsize = checked_groupsize(operands.groupsize);
  problem.zero_points = operands.zero_points.has_value();
  problem.fast_accum = operands.fast_accum;
  settle(problem);
  return problem;
}

void read_as_float16(Tensor& tensor) {
  if (tensor.dtype == DType::kBFloat16) tensor.dtype = DType::kFloat16;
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

void check_dtypes(const Operands& operands) {
  check_dtype("x", operands.x, {DType::kFloat8E4M3});
  check_dtype("weight", operands.weight, {DType::kInt8});
  check_floating("scale", operands.scale);
  if (operands.zero_points) {
    check_dtype("zero_points, which follows scale,", *operands.zero_points, {operands.scale.dtype});
  }
  if (operands.bias) check_floating("bias", *operands.bias);
  if (operands.x_scale) check_dtype("x_scale", *operands.x_scale, {DType::kFloat32});
}

Shape output_shape(const Operands& operands) {
  const Problem variant = checked_variant(operands);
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

void run(Operands& operands, const CallOptions& options) {
  const Tensor& out = operands.out;
  if (operands.float16_bits) read_as_float16(operands.scale);
  if (operands.float16_bits && operands.zero_points) read_as_float16(*operands.zero_points);
  check_dtype("out", out, {DType::kFloat16, DType::kBFloat16});
  check_dtypes(operands);
  check_shape("out", out.shape, output_shape(operands), "[..., N]");
  check_placement(operands, out);
  if (!std::isfinite(operands.out_scale)) {
    fail("out_scale is ", operands.out_scale, " in float32, but must be finite");
  }
  if (out.shape.elements() == 0) return;

  Args args;
  args.problem = checked_variant(operands);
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

const Schema::Registration schema =
    Describe<Operands>("fp8int4_gemm", run)
        .input("x", &Operands::x)
        .input("weight", &Operands::weight)
        .input("scale", &Operands::scale)
        .output("out", &Operands::out, output_shape, &Operands::out_dtype)
        .input("zero_points", &Operands::zero_points)
        .input("bias", &Operands::bias)
        .input("x_scale", &Operands::x_scale)
        .attribute("groupsize", &Operands::groupsize)
        .dtype_choice("out_dtype", &Operands::out_dtype, {DType::kBFloat16, DType::kFloat16})
        .attribute("out_scale", &Operands::out_scale)
        .attribute("fast_accum", &Operands::fast_accum)
        .attribute("float16_bits", &Operands::float16_bits)
        .tuned();

}  // namespace
}  // namespace paddle_tune::fp8int4
