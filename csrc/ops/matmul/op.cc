#include "ops/matmul/op.h"

#include "core/checks.h"
#include "core/dispatch.h"
#include "ops/matmul/problem.h"

#ifdef PADDLE_TUNE_CUDA
#include "ops/matmul/gpu/library.h"
#endif

namespace paddle_tune::matmul {
namespace {

constexpr std::initializer_list<DType> kDTypes = {DType::kFloat16, DType::kBFloat16,
                                                  DType::kFloat32};

// TF32 means nothing to 16-bit operands, so asking for it makes no new variant of them.
Problem variant_of(DType dtype, bool transposed, Bias bias, bool tf32) {
  return {0, 0, 0, dtype, transposed, bias, tf32 && dtype == DType::kFloat32};
}

struct Op {
  using Problem = matmul::Problem;
  using Args = matmul::Args;

  static const std::vector<const Family*>& families() {
    static const std::vector<const Family*> all = {
        &cpu_family(),
#ifdef PADDLE_TUNE_CUDA
        &cublaslt_family(),
#endif
    };
    return all;
  }

  static void check_device([[maybe_unused]] const DeviceInfo& device) {
#ifdef PADDLE_TUNE_CUDA
    if (device.index != kCpu) lt::library();
#endif
  }

  static std::string name(const Problem& problem) {
    std::string text = problem.bias == Bias::kNone ? "matmul." : "addmm.";
    text += name_of(problem.dtype);
    if (problem.transposed) text += ".t";
    if (problem.bias == Bias::kFull) text += ".full";
    if (problem.tf32) text += ".tf32";
    return text;
  }

  static std::string variant(const Problem& problem) { return name(problem); }
  static int groups(const Problem&) { return 1; }
  static int64_t name_id(const Problem& problem) { return problem.variant_id(); }

  static std::optional<Problem> parse(const Cell& cell) {
    for (const DType dtype : kDTypes) {
      for (const Bias bias : {Bias::kNone, Bias::kRow, Bias::kFull}) {
        for (const int flags : {0, 1, 2, 3}) {
          Problem problem = variant_of(dtype, flags & 1, bias, flags & 2);
          if (name(problem) != cell.op) continue;
          problem.m = cell.m;
          problem.n = cell.n;
          problem.k = cell.k;
          return problem;
        }
      }
    }
    return std::nullopt;
  }
};

const SearchSpace::Registration registration(Dispatcher<Op>::search_space);

Bias kind_of(const std::optional<Tensor>& bias) {
  if (!bias) return Bias::kNone;
  return bias->shape.rank() == 1 ? Bias::kRow : Bias::kFull;
}

void check_dtypes(const Operands& operands, const Tensor& out) {
  check_dtype("a", operands.a, kDTypes);
  const DType dtype = operands.a.dtype;
  check_dtype("b, which follows a,", operands.b, {dtype});
  if (operands.bias) check_dtype("bias, which follows a,", *operands.bias, {dtype});
  check_dtype("out, which follows a,", out, {dtype});
}

void check_placement(const Operands& operands, const Tensor& out) {
  const Placement placement("b", operands.b.device);
  placement.check_strided("b", operands.b);
  placement.check_dense("a", operands.a);
  if (operands.bias) placement.check_dense("bias", *operands.bias);
  placement.check_dense("out", out);
}

}  // namespace

Shape output_shape(const Operands& operands) {
  const Shape out = product_shape(operands.a.shape, operands.b.shape);
  if (operands.b.shape[0] == 0) fail("K=0 (from b) is empty, but must be at least 1");
  const int64_t n = out.back();
  if (operands.bias && !operands.bias->shape.matches({n}) && !operands.bias->shape.matches(out)) {
    fail("bias has shape ", operands.bias->shape, ", but must be [N] = ", Shape{n},
         " or [..., N] = ", out);
  }
  return out;
}

void gemm(const Operands& operands, const Tensor& out, const CallOptions& options) {
  check_dtypes(operands, out);
  check_shape("out", out.shape, output_shape(operands), "[..., N]");
  const bool transposed = is_transposed("b", operands.b);
  if (out.shape.elements() == 0) return;
  check_placement(operands, out);

  Args args;
  args.problem = variant_of(out.dtype, transposed, kind_of(operands.bias), operands.tf32);
  args.problem.n = out.shape.back();
  args.problem.m = out.shape.elements() / args.problem.n;
  args.problem.k = operands.a.shape.back();
  args.a = operands.a.data;
  args.b = operands.b.data;
  if (operands.bias) args.bias = operands.bias->data;
  args.out = out.data;

  const Dispatcher<Op>::Launcher launcher(args.problem, out.device, options);
  args.workspace = launcher.workspace();
  launcher.launch(args);
}

std::string op_name(DType dtype, bool transposed, Bias bias, bool tf32) {
  check_dtype("dtype", dtype, kDTypes);
  return Op::name(variant_of(dtype, transposed, bias, tf32));
}

int cublaslt_version() {
#ifdef PADDLE_TUNE_CUDA
  return lt::version();
#else
  return 0;
#endif
}

}  // namespace paddle_tune::matmul
