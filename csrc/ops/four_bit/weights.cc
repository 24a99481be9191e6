#include "ops/four_bit/weights.h"

#include "ops/four_bit/cells.h"
#include "ops/fp8int4/weights.h"
#include "ops/mxfp4/shapes.h"
#include "ops/rounded_int4/shapes.h"

namespace paddle_tune::four_bit {

Problem Form::checked_problem(const Weights& weights) const {
  Problem problem;
  problem.format = format;
  problem.layout = layout;
  problem.groupsize = fp8int4::checked_groupsize(weights.groupsize);
  problem.zero_points = weights.zero_points.has_value();
  settle(problem);

  const Shape& packed = weights.weight.shape;
  check_rank(names.weight, packed, has_experts() ? 3 : 2,
             has_experts() ? "[E, N/2, K]" : "[N/2, K]");
  const Shape k_by_n = fp8int4::unpacked_shape(packed, names.weight);
  problem.k = packed.back();
  problem.n = k_by_n.back();
  if (format == Format::kMxfp4) mxfp4::check_whole_groups(problem.k, names.weight);
  if (has_experts()) {
    check_limit('E', packed[0], names.weight);
    check_total("columns", packed[0], problem.n);
    problem.experts = packed[0];
  }
  return problem;
}

void Form::check_shapes(const Weights& weights, const Problem& problem) const {
  const Shape experts = has_experts() ? Shape{problem.experts} : Shape{};
  const Shape channels = experts.with_last(problem.n);
  const char* const open = has_experts() ? "[E, " : "[";
  const Shape scales =
      problem.groupsize
          ? experts.with_last(blocks_in(problem.k, problem.groupsize)).with_last(problem.n)
          : channels;
  if (format == Format::kMxfp4) {
    check_shape(names.table_offsets, weights.decode_scales.shape,
                mxfp4::table_offsets_shape(channels, problem.k),
                has_experts() ? "[E, ceil(K/64), N, 2]" : "[ceil(K/64), N, 2]");
  } else if (format == Format::kRoundedInt4) {
    check_shape(names.tables, weights.decode_scales.shape,
                rounded_int4::tables_shape(problem.n, problem.k), rounded_int4::kTablesForm);
  }
  if (has_decode_scales()) {
    check_shape(names.scale, weights.scale.shape, scales, has_experts() ? "[E, N]" : "[N]");
  } else if (!weights.scale.shape.matches(scales)) {
    fail(names.scale, " has shape ", weights.scale.shape,
         ", but with groupsize=", weights.groupsize, " it must be ", open,
         problem.groupsize ? "ceil(K/groupsize), N] = " : "N] = ", scales);
  }
  if (weights.zero_points) {
    check_shape(names.zero_points, weights.zero_points->shape, scales, "that of scale");
  }
  if (weights.bias) {
    check_shape(names.bias, weights.bias->shape, channels, has_experts() ? "[E, N]" : "[N]");
  }
}

void Form::check_dtypes(const Weights& weights) const {
  check_dtype(names.weight, weights.weight, {DType::kInt8});
  if (has_decode_scales()) {
    check_dtype(decode_scales_name(), weights.decode_scales, {DType::kUInt8});
    check_dtype(names.scale, weights.scale, {DType::kFloat32});
  }
  check_floating(names.scale, weights.scale);
  if (weights.zero_points && weights.zero_points->dtype != weights.scale.dtype) {
    if (weights.zero_points->dtype_name().find("int") != std::string_view::npos) {
      fail<TypeError>(names.zero_points, " is ", weights.zero_points->dtype_name(),
                      ", but must be a float offset like ", names.scale,
                      "; for weights (q - z) * scale pass -z * scale, or (8 - z) * scale if z runs "
                      "from 0 to 15");
    }
    const std::string name = concat(names.zero_points, ", which follows ", names.scale, ',');
    check_dtype(name.c_str(), *weights.zero_points, {weights.scale.dtype});
  }
  if (weights.bias) check_floating(names.bias, *weights.bias);
}

void Form::check_placement(const Weights& weights, const Placement& placement) const {
  placement.check_vectors(names.weight, weights.weight);
  placement.check_vectors(names.scale, weights.scale);
  if (has_decode_scales()) placement.check_vectors(decode_scales_name(), weights.decode_scales);
  if (weights.zero_points) placement.check_vectors(names.zero_points, *weights.zero_points);
  if (weights.bias) placement.check_vectors(names.bias, *weights.bias);
}

Args args_of(const Weights& weights, const Problem& problem) {
  Args args;
  args.problem = problem;
  args.weight = weights.weight.data;
  args.scale = weights.scale.data;
  args.scale_dtype = weights.scale.dtype;
  args.decode_scales = weights.decode_scales.data;
  if (weights.zero_points) args.zero_points = weights.zero_points->data;
  if (weights.bias) {
    args.bias = weights.bias->data;
    args.bias_dtype = weights.bias->dtype;
  }
  return args;
}

}  // namespace paddle_tune::four_bit
