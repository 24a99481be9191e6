// What the ops that write a packed weight share.
#pragma once

#include "ops/weights/quantize.h"

namespace paddle_tune::weights {

// The tensors that such an op writes. A part that the packing lacks has the shape [0].
struct Outputs {
  Tensor codes, scale, group_scales, zero_points;

  // Checks the tensors that have a name, and points `packed` at them.
  void bind(Packed& packed, const Parts& parts, const Names& names) const;
};

void check_output(const char* name, const Tensor& tensor, const Part& part);
void check_packs_codes_apart(const Packing& packing);

// Checks the shape of float weights.
Packed packed_like(const char* name, const Shape& w, bool is_n_by_k, const Packing& packing,
                   int groupsize);
// Likewise for w [...,K,N], with the dtype that the quantiser's scales have.
Packed packed_from_floats(const Tensor& w, const std::string& packing, int groupsize);

// Adds an output whose shape and dtype are those of a part.
template <class Operands, class Member, class AllParts>
void describe_part(Describe<Operands>& op, const char* name, Member member,
                   AllParts (*parts)(const Operands&), Part AllParts::* part) {
  op.output(
      name, member, [=](const Operands& it) { return (parts(it).*part).shape; },
      [=](const Operands& it) {
        const Part own = parts(it).*part;
        return own ? own.dtype : DType::kUInt8;
      });
}

}  // namespace paddle_tune::weights
