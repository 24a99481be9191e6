#include "ops/fp8_block/op.h"

#include <algorithm>
#include <charconv>

#include "core/checks.h"
#include "core/dispatch.h"
#include "core/integer.h"

namespace paddle_tune::fp8_block {
namespace {

constexpr std::string_view kLayoutNames[] = {"fp8_gemm", "fp8_grouped_contiguous",
                                             "fp8_grouped_masked"};

// Kernels index all groups' rows, and all their columns, in 32 bits.
void check_total(const char* what, int64_t groups, int64_t size) {
  if (groups > 0 && size > kLargestSize / groups) {
    fail(groups, " groups of ", size, ' ', what, " are too many; the limit is ", kLargestSize,
         " in all");
  }
}

struct Op {
  using Problem = fp8_block::Problem;
  using Args = fp8_block::Args;

  static const std::vector<const Family*>& families() {
    static const std::vector<const Family*> all = {
        &cpu_family(),
#ifdef PADDLE_TUNE_CUDA
        &wgmma_family(),
#endif
    };
    return all;
  }

  static void check_device(const DeviceInfo& device) {
    check_is_hopper(device, "the block-scaled fp8 GEMMs need");
  }

  static std::string variant(const Problem& problem) {
    return std::string(kLayoutNames[static_cast<int>(problem.layout)]);
  }

  static int groups(const Problem& problem) { return problem.groups; }

  // A larger expected_m is a server's capacity, and says nothing more about the real counts.
  static int64_t last_rung(const Problem& problem) {
    return problem.layout == Layout::kMasked ? 1024 : kLadder.back();
  }

  static std::string name(const Problem& problem) {
    if (problem.layout == Layout::kDense) return variant(problem);
    return variant(problem) + ".e" + std::to_string(problem.groups);
  }

  static int64_t name_id(const Problem& problem) {
    return int64_t{problem.groups} * 4 + static_cast<int>(problem.layout);
  }

  static std::optional<Problem> parse(const Cell& cell) {
    int groups = 1;
    if (const size_t mark = cell.op.find(".e"); mark != cell.op.npos) {
      std::from_chars(cell.op.data() + mark + 2, cell.op.data() + cell.op.size(), groups);
    }
    for (const Layout layout : {Layout::kDense, Layout::kContiguous, Layout::kMasked}) {
      const Problem problem{layout, cell.m, cell.n, cell.k, groups};
      if (groups < 1 || name(problem) != cell.op) continue;
      check_n(cell.n);
      check_k(cell.k);
      check_total("columns", groups, cell.n);
      return problem;
    }
    return std::nullopt;
  }
};

const SearchSpace::Registration registration(Dispatcher<Op>::search_space);

const char* routing_name(Layout layout) {
  return layout == Layout::kMasked ? "masked_m" : "m_indices";
}

struct Sizes {
  int64_t groups, rows, n, k;
};

Sizes checked_sizes(const Operands& operands) {
  const Shape &lhs = operands.lhs.shape, &rhs = operands.rhs.shape;
  const bool grouped = operands.layout != Layout::kDense;
  const bool masked = operands.layout == Layout::kMasked;
  const char* const lhs_form = masked ? "[G, M, K]" : "[M, K]";
  check_rank("lhs", lhs, masked ? 3 : 2, lhs_form);
  check_rank("rhs", rhs, grouped ? 3 : 2, grouped ? "[G, N, K]" : "[N, K]");
  const Sizes sizes{grouped ? rhs[0] : 1, lhs[lhs.rank() - 2], rhs[rhs.rank() - 2], rhs.back()};
  const auto [groups, rows, n, k] = sizes;
  check_n(n, "rhs");
  check_k(k, "rhs");
  check_rows(rows, "lhs");
  check_total("columns", groups, n);
  if (masked) check_total("rows", groups, rows);
  check_shape("lhs", lhs, masked ? Shape{groups, rows, k} : Shape{rows, k}, lhs_form);
  return sizes;
}

void check_scale_shapes(const Operands& operands, const Sizes& sizes) {
  const int64_t n_blocks = blocks_in(sizes.n, kBlock), k_blocks = blocks_in(sizes.k, kBlock);
  const Shape& lhs_scales = operands.lhs_scales.shape;
  // Spare rows are allowed: callers round them up to align a column-major buffer.
  const int64_t given = lhs_scales.rank() >= 2 ? lhs_scales[lhs_scales.rank() - 2] : 0;
  const int64_t rows = std::max(sizes.rows, given);
  if (operands.layout == Layout::kMasked) {
    check_shape("lhs scales", lhs_scales, {sizes.groups, rows, k_blocks}, "[G, M, ceil(K/128)]");
  } else {
    check_shape("lhs scales", lhs_scales, {rows, k_blocks}, "[M, ceil(K/128)]");
  }
  const Shape& rhs_scales = operands.rhs_scales.shape;
  if (operands.layout == Layout::kDense) {
    check_shape("rhs scales", rhs_scales, {n_blocks, k_blocks}, "[ceil(N/128), ceil(K/128)]");
  } else {
    check_shape("rhs scales", rhs_scales, {sizes.groups, n_blocks, k_blocks},
                "[G, ceil(N/128), ceil(K/128)]");
  }
}

void check_placement(const Operands& operands, const Tensor& out) {
  const Placement placement("rhs", operands.rhs);
  placement.check_vectors("lhs", operands.lhs);
  placement.check_vectors("out", out);
  placement.check_strided("lhs scales", operands.lhs_scales);
  placement.check_dense("rhs scales", operands.rhs_scales);
  if (operands.layout != Layout::kDense) {
    placement.check_dense(routing_name(operands.layout), operands.routing);
  }
}

Shape output_shape(const Operands& operands) {
  const Sizes sizes = checked_sizes(operands);
  check_scale_shapes(operands, sizes);
  if (operands.layout == Layout::kContiguous) {
    check_shape("m_indices", operands.routing.shape, {sizes.rows}, "[M]");
  } else if (operands.layout == Layout::kMasked) {
    if (!operands.routing.shape.matches({sizes.groups, 1})) {
      check_shape("masked_m", operands.routing.shape, {sizes.groups}, "[G, 1] or [G]");
    }
    if (operands.expected_m < 0) {
      fail("expected_m is ", operands.expected_m, ", but must be a count of rows");
    }
  }
  return operands.lhs.shape.without_last().with_last(sizes.n);
}

void check_dtypes(const Operands& operands, DType out_dtype) {
  check_dtype("lhs", operands.lhs, {DType::kFloat8E4M3});
  check_dtype("lhs scales", operands.lhs_scales, {DType::kFloat32});
  check_dtype("rhs", operands.rhs, {DType::kFloat8E4M3});
  check_dtype("rhs scales", operands.rhs_scales, {DType::kFloat32});
  if (operands.layout != Layout::kDense) {
    check_dtype(routing_name(operands.layout), operands.routing, {DType::kInt32});
  }
  check_dtype("out", out_dtype, {DType::kBFloat16});
}

// Only the CPU can read the routing without waiting. A GPU stays in bounds whatever it holds.
void check_m_indices(const int32_t* indices, int64_t rows, int64_t experts) {
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t first = row / kBlock * kBlock;
    if (indices[row] >= experts) {
      fail("m_indices[", row, "] is ", indices[row], ", but rhs has ", experts,
           " experts; use -1 for padding");
    }
    if (indices[row] >= 0 && indices[row] != indices[first]) {
      fail("m_indices[", row, "] is ", indices[row], ", but m_indices[", first, "] is ",
           indices[first], "; start each expert's rows at a multiple of ", kBlock,
           ", and pad with -1");
    }
  }
}

void check_masked_m(const int32_t* counts, int64_t rows, int64_t experts) {
  for (int64_t expert = 0; expert < experts; ++expert) {
    if (counts[expert] < 0 || counts[expert] > rows) {
      fail("masked_m[", expert, "] is ", counts[expert], ", but must be from 0 to ", rows,
           ", the rows that lhs has for each expert");
    }
  }
}

}  // namespace

void gemm(const Operands& operands, const Tensor& out, const CallOptions& options) {
  const Layout layout = operands.layout;
  check_dtype("out", out, {DType::kBFloat16});
  check_dtypes(operands, out.dtype);
  check_shape("out", out.shape, output_shape(operands),
              layout == Layout::kMasked ? "[G, M, N]" : "[M, N]");
  check_placement(operands, out);
  const auto [groups, rows, n, k] = checked_sizes(operands);
  if (out.shape.elements() == 0) return;
  const auto* const routing = static_cast<const int32_t*>(operands.routing.data);
  if (out.device == kCpu && layout == Layout::kContiguous) check_m_indices(routing, rows, groups);
  if (out.device == kCpu && layout == Layout::kMasked) check_masked_m(routing, rows, groups);
  if (groups == 0) return;

  Args args;
  args.problem = {layout, key_m(layout, rows, groups, operands.expected_m), n, k,
                  static_cast<int>(groups)};
  args.rows = rows;
  args.lhs = operands.lhs.data;
  args.rhs = operands.rhs.data;
  const Tensor& scales = operands.lhs_scales;
  args.lhs_scales = static_cast<const float*>(scales.data);
  args.scale_group_stride = layout == Layout::kMasked ? scales.stride(0) : 0;
  args.scale_row_stride = scales.stride(scales.shape.rank() - 2);
  args.scale_block_stride = scales.stride(scales.shape.rank() - 1);
  args.rhs_scales = static_cast<const float*>(operands.rhs_scales.data);
  args.out = out.data;
  args.routing = routing;
  Dispatcher<Op>::Launcher(args.problem, out.device, options).launch(args);
}

std::string op_name(Layout layout, int groups) { return Op::name({layout, 0, 0, 0, groups}); }

int64_t key_m(Layout layout, int64_t rows, int groups, int64_t expected_m) {
  if (layout == Layout::kMasked) return std::min(std::max<int64_t>(expected_m, 1), rows);
  return layout == Layout::kContiguous ? ceil_div(rows, std::max(groups, 1)) : rows;
}

}  // namespace paddle_tune::fp8_block
