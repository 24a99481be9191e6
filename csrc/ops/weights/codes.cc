// pack_codes: the codes of pack_weight, on the device that will hold them. pack_scales has the
// rest.
#include "ops/weights/codes.h"

#include "core/cpu/threads.h"
#include "core/workspace.h"
#include "ops/weights/op.h"

namespace paddle_tune::weights {
namespace {

using mixed_input::kAtomSize;

struct Operands {
  Tensor elements;  // uint8 [...,N,K * bits / 8]
  Tensor codes;
  std::string packing;
};

Parts parts_of(const Operands& it) {
  const Packing& packing = packing_named(it.packing);
  check_packs_codes_apart(packing);
  const Shape& bytes = it.elements.shape;
  if (bytes.rank() < 2) fail("elements has shape ", bytes, ", but must be [..., N, K]");
  check_limit('K', bytes.back(), "elements");
  const Shape weights = bytes.without_last().with_last(bytes.back() * 8 / packing.bits());
  return packed_like("elements", weights, true, packing, -1).parts(false);
}

void run(const Operands& it, const CallOptions& options) {
  check_dtype("elements", it.elements, {DType::kUInt8});
  check_dtype("codes", it.codes, {DType::kInt8});
  check_shape("codes", it.codes.shape, parts_of(it).codes.shape, "the shape that the inputs give");
  const Placement placement("elements", it.elements);
  placement.check_vectors("codes", it.codes);
  if (it.codes.shape.elements() == 0) return;

  const Packing& packing = packing_named(it.packing);
  const int bits = packing.bits();
  CodeArgs args = {};
  args.matrices = bits / 4;
  args.pairs = it.codes.shape.elements() / (2 * kAtomSize * bits / 8);
  args.atoms_k = it.elements.shape.back() / (kAtomSize * bits / 8);
  for (int code = 0; code < 16; ++code) {
    args.nibbles |= uint64_t{packing.code_layout->nibble_of(code)} << 4 * code;
  }
  for (int source = 0; source < 2 * kAtomSize * bits; ++source) {
    const int code = source / bits, matrix_bits = 8 * mixed_input::kMatrixBytes;
    const int place =
        packing.code_layout->place_of(code % kAtomSize, code / kAtomSize, source % bits);
    args.sources[place / matrix_bits][place % matrix_bits] = source;
  }
  args.elements = static_cast<const uint8_t*>(it.elements.data);
  args.codes = static_cast<uint8_t*>(it.codes.data);
  const Context context(it.codes.device, options);
  if (it.codes.device != kCpu) check_is_ampere_or_later(context.device);
  context.run(args);
}

const Schema::Registration schema = [] {
  Describe<Operands> op("pack_codes", run);
  op.input("elements", &Operands::elements);
  describe_part(op, "codes", &Operands::codes, parts_of, &Parts::codes);
  return op.attribute("packing", &Operands::packing).not_in_paddle();
}();

}  // namespace

void run_on_cpu(const CodeArgs& args) {
  const int64_t strip_pairs = args.atoms_k * kAtomSize / 2;
  cpu::parallel_for(args.pairs / strip_pairs, 1024.0 * args.pairs, [&](int64_t strip) {
    for (int64_t i = 0; i < strip_pairs; ++i) pack_pair_of_atom(args, strip * strip_pairs + i);
  });
}

}  // namespace paddle_tune::weights
