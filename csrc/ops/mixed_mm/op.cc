#include "ops/mixed_mm/op.h"

#include "core/checks.h"
#include "core/dispatch.h"
#include "gemm/mixed_input.h"

namespace paddle_tune::mixed_mm {
namespace {

using namespace gemm::mixed_input;
using gemm::Format;

constexpr int64_t kSizeLimit = (int64_t{1} << 30) - 1;

// The sources name the arguments that gave the sizes, if any.
void check_sizes(int64_t m, int64_t n, int64_t k, const char* m_source, const char* nk_source) {
  check_limit('M', m, m_source, kSizeLimit);
  check_limit('N', n, nk_source, kSizeLimit);
  check_limit('K', k, nk_source, kSizeLimit);
  check_n(n, nk_source);
  check_k(k, nk_source);
}

Problem problem_of(int64_t m, int64_t n, int64_t k, DType dtype, bool transposed) {
  Problem problem{m, n, k};
  problem.format = transposed ? Format::kInt8Transposed : Format::kInt8;
  problem.x_dtype = dtype;
  return problem;
}

struct Op {
  using Problem = gemm::mixed_input::Problem;
  using Args = gemm::mixed_input::Args;

  static const std::vector<const Family*>& families() {
    static const std::vector<const Family*> all = {
        &cpu_family(),
#ifdef PADDLE_TUNE_CUDA
        &wgmma_family(),
#endif
    };
    return all;
  }

  static void check_device(const DeviceInfo& device) { check_is_hopper(device, "mixed_mm needs"); }

  static std::string name(const Problem& problem) {
    return op_name(problem.x_dtype, problem.format == Format::kInt8Transposed);
  }

  static std::string variant(const Problem& problem) { return name(problem); }
  static int groups(const Problem&) { return 1; }

  static int64_t name_id(const Problem& problem) {
    return static_cast<int>(problem.x_dtype) * 2 + (problem.format == Format::kInt8Transposed);
  }

  static std::optional<Problem> parse(const Cell& cell) {
    for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
      for (const bool transposed : {false, true}) {
        if (op_name(dtype, transposed) != cell.op) continue;
        check_sizes(cell.m, cell.n, cell.k, nullptr, nullptr);
        return problem_of(cell.m, cell.n, cell.k, dtype, transposed);
      }
    }
    return std::nullopt;
  }
};

const SearchSpace::Registration registration(Dispatcher<Op>::search_space);

void check_dtypes(const Operands& operands, const Tensor& out) {
  check_dtype("a", operands.a, {DType::kFloat16, DType::kBFloat16});
  check_dtype("b", operands.b, {DType::kInt8, DType::kUInt8});
  if (operands.scale) check_floating("scale", *operands.scale);
  check_dtype("out, which follows a,", out, {operands.a.dtype});
}

void check_placement(const Operands& operands, const Tensor& out) {
  const Placement placement("b", operands.b.device);
  placement.check_aligned("b", operands.b);
  placement.check_vectors("a", operands.a);
  placement.check_vectors("out", out);
  if (operands.scale) placement.check_vectors("scale", *operands.scale);
}

}  // namespace

Shape output_shape(const Operands& operands) {
  const Shape shape = product_shape(operands.a.shape, operands.b.shape);
  const int64_t n = shape.back();
  check_sizes(shape.without_last().elements(), n, operands.b.shape[0], "a", "b");
  if (operands.scale && !operands.scale->shape.matches({1, n})) {
    check_shape("scale", operands.scale->shape, {n}, "[1, N] or [N]");
  }
  return shape;
}

void gemm(const Operands& operands, const Tensor& out, const CallOptions& options) {
  check_dtypes(operands, out);
  check_shape("out", out.shape, output_shape(operands), "[..., N]");
  const bool transposed = is_transposed("b", operands.b);
  if (out.shape.elements() == 0) return;
  check_placement(operands, out);

  const int64_t k = operands.b.shape[0], n = operands.b.shape[1];
  Args args;
  args.problem = problem_of(out.shape.elements() / n, n, k, out.dtype, transposed);
  args.x = operands.a.data;
  args.weight = operands.b.data;
  args.weights_are_unsigned = operands.b.dtype == DType::kUInt8;
  if (operands.scale) {
    args.scale = operands.scale->data;
    args.scale_dtype = operands.scale->dtype;
  }
  args.out = out.data;
  args.out_dtype = out.dtype;
  Dispatcher<Op>::Launcher(args.problem, out.device, options).launch(args);
}

std::string op_name(DType dtype, bool transposed) {
  return concat("mixed_mm.", name_of(dtype), transposed ? ".t" : "");
}

}  // namespace paddle_tune::mixed_mm
