// The block-scaled GEMMs' keys and families, and the checks of their weights.
#include "core/checks.h"
#include "core/dispatch.h"
#include "ops/fp8_block/op.h"
#include "ops/routing.h"

namespace paddle_tune::fp8_block {

using namespace gemm::block_scaled;

static const Dispatcher<Op>::Registration cells;

const std::vector<const Family*>& Op::families() {
  static const std::vector<const Family*> all = {
      &cpu_family(),
#ifdef PADDLE_TUNE_CUDA
      &wgmma_family(),
#endif
  };
  return all;
}

void Op::check_device(const DeviceInfo& device) {
  check_is_hopper(device, "the block-scaled fp8 GEMMs need");
}

Keys<Problem> Op::keys() {
  return Keys<Problem>("fp8_block", "fp8_gemm")
      .choice("layout", &Problem::layout,
              {{Layout::kDense, "dense"},
               {Layout::kContiguous, "contiguous", "", "fp8_grouped_contiguous"},
               {Layout::kMasked, "masked", "", "fp8_grouped_masked"},
               {Layout::kOffsets, "offsets", "", "fp8_grouped_offsets"}})
      .experts("groups", &Problem::experts,
               [](const Problem& problem) { return problem.layout != Layout::kDense; });
}

void Op::check_sizes(const Problem& problem) {
  check_n(problem.n);
  check_k(problem.k);
  check_total("columns", problem.experts, problem.n);
}

int64_t Op::last_rung(const Problem& problem) { return last_rung_of(problem.layout); }

Problem checked_problem(Layout layout, const char* name, const Shape& weights) {
  const bool grouped = layout != Layout::kDense;
  check_rank(name, weights, grouped ? 3 : 2, grouped ? "[G, N, K]" : "[N, K]");
  const int64_t experts = grouped ? weights[0] : 1, n = weights[grouped], k = weights.back();
  check_n(n, name);
  check_k(k, name);
  check_total("columns", experts, n);
  check_limit('G', experts, name);
  return {layout, 0, n, k, static_cast<int>(experts)};
}

void check_weight_scales(const char* name, const Shape& scales, const Problem& problem) {
  const int64_t n_blocks = blocks_in(problem.n, kBlock), k_blocks = blocks_in(problem.k, kBlock);
  if (problem.layout == Layout::kDense) {
    check_shape(name, scales, {n_blocks, k_blocks}, "[ceil(N/128), ceil(K/128)]");
  } else {
    check_shape(name, scales, {problem.experts, n_blocks, k_blocks},
                "[G, ceil(N/128), ceil(K/128)]");
  }
}

int64_t looked_up_m(const std::string& layout, int64_t rows, int experts, int64_t expected_m) {
  static const Keys<Problem> keys = Op::keys();
  const Problem variant = *keys.problem_of({keys.name_of({layout, std::nullopt})});
  return key_m(variant.layout, rows, experts, expected_m);
}

}  // namespace paddle_tune::fp8_block
