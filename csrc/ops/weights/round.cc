// round_weight: floats [K,N] on any device to the elements and scales that pack_weight takes. With
// round_small_groups, that then gives quantize_weight's very bytes.
#include "ops/weights/round.h"

#include "core/cpu/threads.h"
#include "core/workspace.h"
#include "ops/weights/op.h"

namespace paddle_tune::weights {
namespace {

struct Operands {
  Tensor w, elements, scales;
  std::string packing;
  int groupsize = -1;
  std::string method = "mse";

  Packed packed() const {
    if (w.shape.rank() != 2) fail("w has shape ", w.shape, ", but must be [K, N]");
    return packed_from_floats(w, packing, groupsize);
  }
};

struct Results {
  Part elements, scales;
};

Results results_of(const Operands& operands) {
  const Packed packed = operands.packed();
  const Matrix& matrix = packed.matrix;
  return {{{matrix.n, blocks_in(matrix.k, 32 / packed.packing.bits())}, DType::kInt32},
          {{matrix.n, matrix.groups()}, matrix.scale_dtype}};
}

void run(const Operands& operands, const CallOptions& options) {
  const Tensor &w = operands.w, &elements = operands.elements, &scales = operands.scales;
  const Packed packed = operands.packed();
  const Results results = results_of(operands);
  check_floating("w", w);
  const Placement placement("w", w.device);
  placement.check_dense("w", w);
  const auto check = [&](const char* name, const Tensor& tensor, const Part& part) {
    check_dtype(name, tensor, {part.dtype});
    check_shape(name, tensor.shape, part.shape, "the shape that the inputs give");
    placement.check_dense(name, tensor);
  };
  check("elements", elements, results.elements);
  check("scales", scales, results.scales);

  const Matrix& matrix = packed.matrix;
  const RoundArgs args{rounding_of(packed, method_named(operands.method)),
                       matrix.n,
                       matrix.k,
                       matrix.groupsize ? matrix.groupsize : matrix.k,
                       packed.packing.bits(),
                       packed.packing.scale_channels,
                       w.dtype,
                       scales.dtype,
                       w.data,
                       static_cast<uint32_t*>(elements.data),
                       scales.data};
  const Context context(w.device, options);
  if (w.device != kCpu) check_is_ampere_or_later(context.device);
  context.run(args);
}

const Schema::Registration schema = [] {
  Describe<Operands> op("round_weight", run);
  op.input("w", &Operands::w);
  describe_part(op, "elements", &Operands::elements, results_of, &Results::elements);
  describe_part(op, "scales", &Operands::scales, results_of, &Results::scales);
  return op.attribute("packing", &Operands::packing)
      .attribute("groupsize", &Operands::groupsize)
      .attribute("method", &Operands::method)
      .not_in_paddle();
}();

}  // namespace

void run_on_cpu(const RoundArgs& args) {
  cpu::parallel_for(args.n, 8.0 * kSearchSteps * args.n * args.k, [&](int64_t channel) {
    for (int64_t group = 0; group < args.groups(); ++group) round_group(args, channel, group);
  });
}

}  // namespace paddle_tune::weights
