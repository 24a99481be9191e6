#include "ops/four_bit/cells.h"

#include "core/checks.h"
#include "ops/mxfp4/shapes.h"
#include "ops/routing.h"

namespace paddle_tune::four_bit {
namespace {

using namespace gemm::mixed_input;
using gemm::Format;
using gemm::RowLayout;

Keys<Problem> with_scale_modes(Keys<Problem> keys) {
  return keys
      .choice("groupsize", &Problem::groupsize,
              {{0, -1}, {0, 0}, {32, 32, ".g32"}, {64, 64, ".g64"}, {128, 128, ".g128"}})
      .flag("zero_points", &Problem::zero_points, ".zeros")
      .settled_by(settle);
}

const Dispatcher<Int4Op>::Registration int4_cells;
const Dispatcher<GroupedInt4Op>::Registration grouped_int4_cells;
const Dispatcher<Mxfp4Op>::Registration mxfp4_cells;
const Dispatcher<RoundedInt4Op>::Registration rounded_int4_cells;

}  // namespace

void settle(Problem& problem) {
  if (problem.zero_points && !problem.groupsize) {
    fail("zero_points came with one scale a channel, but need a groupsize of 32, 64 or 128");
  }
  problem.fast_accum &= !problem.groupsize;
  problem.fast_accum |= problem.format == Format::kRoundedInt4;
}

const Int4Op::Families& Int4Op::families() {
  static const Families all = {
      &cpu_family(),
#ifdef PADDLE_TUNE_CUDA
      &wgmma_family(),
      &mma_family(),
#endif
  };
  return all;
}

void Int4Op::check_device(const DeviceInfo& device) { check_has_fp8(device); }

Keys<Problem> Int4Op::keys() {
  return with_scale_modes({"fp8int4", "scaled_gemm_f8_i4_f16"})
      .flag("fast_accum", &Problem::fast_accum, ".fast");
}

void Int4Op::check_sizes(const Problem& problem) {
  check_n(problem.n);
  check_k(problem.k);
  check_total("columns", problem.experts, problem.n);
}

int64_t Int4Op::last_rung(const Problem& problem) { return last_rung_of(problem.layout); }

Keys<Problem> GroupedInt4Op::keys() {
  Keys<Problem> keys("fp8int4_grouped", "fp8int4_grouped");
  keys.choice("layout", &Problem::layout,
              {{RowLayout::kOffsets, "offsets"},
               {RowLayout::kMasked, "masked", "", "fp8int4_grouped_masked"}});
  return with_scale_modes(keys).experts("experts", &Problem::experts);
}

const Int4Op::Families& Mxfp4Op::families() {
  static const Families all = {
      &cpu_family(),
#ifdef PADDLE_TUNE_CUDA
      &wgmma_family(),
#endif
  };
  return all;
}

void Mxfp4Op::check_device(const DeviceInfo& device) {
  check_is_hopper(device, "MXFP4 weights need");
}

Keys<Problem> Mxfp4Op::keys() {
  Problem base;
  base.format = Format::kMxfp4;
  return Keys<Problem>("fp8fp4", "fp8fp4", base)
      .choice("layout", &Problem::layout,
              {{RowLayout::kDense, "dense"},
               {RowLayout::kOffsets, "offsets", "", "fp8fp4_grouped"},
               {RowLayout::kMasked, "masked", "", "fp8fp4_grouped_masked"}})
      .experts("experts", &Problem::experts,
               [](const Problem& problem) { return problem.layout != RowLayout::kDense; });
}

void Mxfp4Op::check_sizes(const Problem& problem) {
  mxfp4::check_whole_groups(problem.k);
  Int4Op::check_sizes(problem);
}

void RoundedInt4Op::check_device(const DeviceInfo& device) {
  check_is_hopper(device, "rounded int4 weights need");
}

// A stem of its own, so that no reader can take it for a variant of the exact op.
Keys<Problem> RoundedInt4Op::keys() {
  Problem base;
  base.format = Format::kRoundedInt4;
  return Keys<Problem>("fp8int4_rounded", "fp8int4_rounded.g128", base).settled_by(settle);
}

}  // namespace paddle_tune::four_bit
