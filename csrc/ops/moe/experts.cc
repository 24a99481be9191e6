#include "ops/moe/experts.h"

#include "ops/four_bit/cells.h"
#include "ops/fp8_block/op.h"

namespace paddle_tune::moe {
namespace {

using four_bit::Form;
using four_bit::Weights;
using gemm::block_scaled::kBlock;

void set_rows(four_bit::Args& args, const Rows& rows, void* workspace) {
  args.problem.rows = rows.count;
  args.routing_values = rows.ends;
  args.x = rows.x;
  args.x_scale = rows.scales;
  args.out = rows.out;
  args.workspace = workspace;
}

void set_rows(fp8_block::Op::Args& args, const Rows& rows, void*) {
  args.rows = rows.count;
  args.routing = rows.ends;
  args.lhs = rows.x;
  args.lhs_scales = rows.scales;
  args.out = rows.out;
}

template <class Op>
class ExpertsOf final : public Experts {
 public:
  ExpertsOf(const typename Op::Args& args, int count, int x_groupsize)
      : Experts(count, args.problem.n, args.problem.k, x_groupsize), args_(args) {}

  void prepare(int64_t rows, int device, const CallOptions& options,
               Workspace& workspace) override {
    set_rows(args_, {rows, nullptr, nullptr, nullptr, nullptr}, nullptr);
    args_.problem.m = gemm::offsets_key_m(rows, count);
    launcher_.emplace(args_.problem, device, options, &workspace);
  }

  void multiply(const Rows& rows) override {
    set_rows(args_, rows, launcher_->workspace());
    launcher_->launch(args_);
  }

 private:
  typename Op::Args args_;
  std::optional<typename Dispatcher<Op>::Launcher> launcher_;
};

std::unique_ptr<Experts> block_scaled(const Weights& weights, const Form& form,
                                      const Placement& placement) {
  const four_bit::Names& names = form.names;
  const char* const extra = weights.zero_points                       ? names.zero_points
                            : weights.bias                            ? names.bias
                            : form.format == four_bit::Format::kMxfp4 ? names.table_offsets
                                                                      : nullptr;
  if (extra) fail(extra, " came with block-scaled fp8 weights, which take none");
  check_dtype(names.scale, weights.scale, {DType::kFloat32});
  fp8_block::Op::Args args;
  args.problem = fp8_block::checked_problem(form.layout, names.weight, weights.weight.shape);
  fp8_block::check_weight_scales(names.scale, weights.scale.shape, args.problem);
  placement.check_vectors(names.weight, weights.weight);
  placement.check_dense(names.scale, weights.scale);
  args.rhs = weights.weight.data;
  args.rhs_scales = static_cast<const float*>(weights.scale.data);
  args.scale_row_stride = ceil_div(args.problem.k, kBlock);
  args.scale_block_stride = 1;
  return std::make_unique<ExpertsOf<fp8_block::Op>>(args, args.problem.experts, kBlock);
}

}  // namespace

std::unique_ptr<Experts> Experts::checked(const Weights& weights, const Form& form,
                                          const Placement& placement) {
  if (weights.weight.dtype == DType::kFloat8E4M3) return block_scaled(weights, form, placement);
  const bool is_mxfp4 = form.format == four_bit::Format::kMxfp4;
  if (is_mxfp4 && weights.zero_points) {
    fail(form.names.zero_points, " came with MXFP4 weights, which take none");
  }
  form.check_dtypes(weights);
  const four_bit::Problem problem = form.checked_problem(weights);
  form.check_shapes(weights, problem);
  form.check_placement(weights, placement);
  const four_bit::Args args = args_of(weights, problem);
  if (is_mxfp4) return std::make_unique<ExpertsOf<four_bit::Mxfp4Op>>(args, problem.experts, 0);
  return std::make_unique<ExpertsOf<four_bit::GroupedInt4Op>>(args, problem.experts, 0);
}

}  // namespace paddle_tune::moe
