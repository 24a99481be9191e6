// The block-scaled fp8 GEMM, dense or grouped by expert. Kb = ceil(K/128) and Nb = ceil(N/128).
#include "ops/fp8_block/op.h"

#include <algorithm>

#include "core/checks.h"
#include "core/dispatch.h"
#include "core/integer.h"
#include "core/schema.h"
#include "ops/routing.h"

namespace paddle_tune::fp8_block {
namespace {

using namespace gemm::block_scaled;

struct Operands {
  Layout layout = Layout::kDense;
  Tensor lhs;         // e4m3 [M,K]; masked: [G,M,K]
  Tensor lhs_scales;  // float32 [M or more,Kb]; masked: [G,M or more,Kb]. Any strides.
  Tensor rhs;         // e4m3 [N,K]; grouped: [G,N,K]
  Tensor rhs_scales;  // float32 [Nb,Kb]; grouped: [G,Nb,Kb]
  Tensor out;         // bfloat16
  // int32. Contiguous: m_indices [M]. Masked: masked_m [G] or [G,1]. Offsets: running totals [G].
  Tensor routing;
  int64_t expected_m = 0;  // Masked: a hint of the rows of an expert.
  // The rest serve Paddle's op, which has all layouts in one. Paddle would copy strided scales, so
  // they come as the flat memory that they lie in.
  int layout_number = 0;
  std::optional<Tensor> any_routing;
  Shape scales_shape, scales_strides;
};

const char* routing_name(Layout layout) {
  if (layout == Layout::kOffsets) return "offsets";
  return layout == Layout::kMasked ? "masked_m" : "m_indices";
}

struct Sizes {
  int64_t experts, rows, n, k;
};

Sizes checked_sizes(const Operands& operands) {
  const Shape &lhs = operands.lhs.shape, &rhs = operands.rhs.shape;
  const bool masked = operands.layout == Layout::kMasked;
  const char* const lhs_form = masked ? "[G, M, K]" : "[M, K]";
  check_rank("lhs", lhs, masked ? 3 : 2, lhs_form);
  const Problem problem = checked_problem(operands.layout, "rhs", rhs);
  const Sizes sizes{problem.experts, lhs[lhs.rank() - 2], problem.n, problem.k};
  const auto [experts, rows, n, k] = sizes;
  check_rows(rows, "lhs");
  if (masked) check_total("rows", experts, rows);
  check_shape("lhs", lhs, masked ? Shape{experts, rows, k} : Shape{rows, k}, lhs_form);
  return sizes;
}

void check_scale_shapes(const Operands& operands, const Sizes& sizes) {
  const int64_t k_blocks = blocks_in(sizes.k, kBlock);
  const Shape& lhs_scales = operands.lhs_scales.shape;
  // Spare rows are allowed: callers round them up to align a column-major buffer.
  const int64_t given = lhs_scales.rank() >= 2 ? lhs_scales[lhs_scales.rank() - 2] : 0;
  const int64_t rows = std::max(sizes.rows, given);
  if (operands.layout == Layout::kMasked) {
    check_shape("lhs scales", lhs_scales, {sizes.experts, rows, k_blocks}, "[G, M, ceil(K/128)]");
  } else {
    check_shape("lhs scales", lhs_scales, {rows, k_blocks}, "[M, ceil(K/128)]");
  }
  check_weight_scales("rhs scales", operands.rhs_scales.shape,
                      {operands.layout, 0, sizes.n, sizes.k, static_cast<int>(sizes.experts)});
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
    if (!operands.routing.shape.matches({sizes.experts, 1})) {
      check_shape("masked_m", operands.routing.shape, {sizes.experts}, "[G, 1] or [G]");
    }
    check_expected_m(operands.expected_m);
  } else if (operands.layout == Layout::kOffsets) {
    check_shape("offsets", operands.routing.shape, {sizes.experts}, "[G]");
  }
  return operands.lhs.shape.without_last().with_last(sizes.n);
}

void check_dtypes(const Operands& operands) {
  check_dtype("lhs", operands.lhs, {DType::kFloat8E4M3});
  check_dtype("lhs scales", operands.lhs_scales, {DType::kFloat32});
  check_dtype("rhs", operands.rhs, {DType::kFloat8E4M3});
  check_dtype("rhs scales", operands.rhs_scales, {DType::kFloat32});
  if (operands.layout != Layout::kDense) {
    check_dtype(routing_name(operands.layout), operands.routing, {DType::kInt32});
  }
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

void restore_strided_scales(Operands& operands) {
  Tensor& scales = operands.lhs_scales;
  const int64_t flat = scales.is_contiguous() ? scales.shape.elements() : 0;
  scales.shape = operands.scales_shape;
  scales.strides = operands.scales_strides;
  if (scales.strides.rank() != scales.shape.rank() || scales.span() < 0 || scales.span() > flat) {
    fail("lhs scales of shape ", scales.shape, " and strides ", scales.strides, " do not lie in ",
         flat, " values");
  }
}

void run(Layout layout, Operands& operands, const CallOptions& options) {
  const Tensor& out = operands.out;
  operands.layout = layout;
  check_dtype("out", out, {DType::kBFloat16});
  check_dtypes(operands);
  check_shape("out", out.shape, output_shape(operands),
              layout == Layout::kMasked ? "[G, M, N]" : "[M, N]");
  check_placement(operands, out);
  const auto [experts, rows, n, k] = checked_sizes(operands);
  if (out.shape.elements() == 0) return;
  const auto* const routing = static_cast<const int32_t*>(operands.routing.data);
  if (out.device == kCpu && layout == Layout::kContiguous) check_m_indices(routing, rows, experts);
  if (out.device == kCpu && layout == Layout::kMasked) check_masked_m(routing, rows, experts);
  if (out.device == kCpu && layout == Layout::kOffsets) {
    gemm::checked_expert_rows({layout, static_cast<int>(experts), static_cast<int>(rows), routing},
                              "offsets");
  }
  if (experts == 0) return;

  Args args;
  args.problem = {layout, key_m(layout, rows, experts, operands.expected_m), n, k,
                  static_cast<int>(experts)};
  args.rows = rows;
  args.lhs = operands.lhs.data;
  args.rhs = operands.rhs.data;
  const Tensor& scales = operands.lhs_scales;
  args.lhs_scales = static_cast<const float*>(scales.data);
  args.scale_expert_stride = layout == Layout::kMasked ? scales.stride(0) : 0;
  args.scale_row_stride = scales.stride(scales.shape.rank() - 2);
  args.scale_block_stride = scales.stride(scales.shape.rank() - 1);
  args.rhs_scales = static_cast<const float*>(operands.rhs_scales.data);
  args.out = out.data;
  args.routing = routing;
  Dispatcher<Op>::Launcher(args.problem, out.device, options).launch(args);
}

template <Layout kLayout>
void run_as(Operands& operands, const CallOptions& options) {
  run(kLayout, operands, options);
}

void run_any_layout(Operands& operands, const CallOptions& options) {
  constexpr Layout kLayouts[] = {Layout::kDense, Layout::kContiguous, Layout::kMasked};
  const size_t number = operands.layout_number;
  if (number >= std::size(kLayouts))
    fail("layout is ", operands.layout_number, ", but must be 0, 1 or 2");
  operands.routing = operands.any_routing.value_or(Tensor{});
  if (operands.scales_shape.rank() > 0) restore_strided_scales(operands);
  run(kLayouts[number], operands, options);
}

Describe<Operands> describe(const char* name, void (*run)(Operands&, const CallOptions&)) {
  return Describe<Operands>(name, run)
      .input("lhs", &Operands::lhs)
      .strided_input("lhs_scales", &Operands::lhs_scales)
      .input("rhs", &Operands::rhs)
      .input("rhs_scales", &Operands::rhs_scales)
      .written("out", &Operands::out)
      .tuned();
}

const Schema::Registration schemas[] = {
    describe("fp8_gemm", run_as<Layout::kDense>).not_in_paddle(),
    describe("fp8_grouped_gemm_contiguous", run_as<Layout::kContiguous>)
        .input("m_indices", &Operands::routing)
        .not_in_paddle(),
    describe("fp8_grouped_gemm_masked", run_as<Layout::kMasked>)
        .input("masked_m", &Operands::routing)
        .attribute("expected_m", &Operands::expected_m)
        .not_in_paddle(),
    describe("fp8_grouped_gemm_offsets", run_as<Layout::kOffsets>)
        .input("offsets", &Operands::routing)
        .not_in_paddle(),
    describe("fp8_block_gemm", run_any_layout)
        .input("routing", &Operands::any_routing)
        .attribute("layout", &Operands::layout_number)
        .attribute("expected_m", &Operands::expected_m)
        .attribute("scales_shape", &Operands::scales_shape)
        .attribute("scales_strides", &Operands::scales_strides),
};

}  // namespace
}  // namespace paddle_tune::fp8_block
