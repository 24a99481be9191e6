// The ops that prepare int4 weights.
#include "core/schema.h"
#include "ops/fp8int4/weights.h"

namespace paddle_tune::fp8int4 {
namespace {

struct Operands {
  Tensor matrix;  // [K,N]
  Tensor weight;  // The same, packed.
  Tensor scale;
  int groupsize = -1;
  DType scale_dtype = DType::kFloat16;
};

Shape shape_of_matrix(const Operands& it) { return unpacked_shape(it.weight.shape); }
Shape shape_of_weight(const Operands& it) { return packed_shape(it.matrix.shape); }
Shape shape_of_scale(const Operands& it) { return scale_shape(it.matrix.shape, it.groupsize); }

void run_pack(const Operands& it, const CallOptions&) { pack(it.matrix, it.weight); }
void run_unpack(const Operands& it, const CallOptions&) { unpack(it.weight, it.matrix); }

Describe<Operands> describe_quantize(const char* name, Method method) {
  const auto run = [method](const Operands& it, const CallOptions&) {
    quantize(it.matrix, it.groupsize, method, it.weight, it.scale);
  };
  return Describe<Operands>(name, run)
      .input("w", &Operands::matrix)
      .output("weight", &Operands::weight, shape_of_weight, DType::kInt8)
      .output("scale", &Operands::scale, shape_of_scale, &Operands::scale_dtype)
      .dtype_choice("scale_dtype", &Operands::scale_dtype,
                    {DType::kFloat16, DType::kBFloat16, DType::kFloat32})
      .attribute("groupsize", &Operands::groupsize)
      .on_host();
}

const Schema::Registration schemas[] = {
    describe_quantize("quantize_int4", Method::kAbsmax),
    describe_quantize("quantize_int4_mse", Method::kMse),
    Describe<Operands>("pack_int4", run_pack)
        .input("q", &Operands::matrix)
        .output("weight", &Operands::weight, shape_of_weight, DType::kInt8)
        .on_host(),
    Describe<Operands>("unpack_int4", run_unpack)
        .input("weight", &Operands::weight)
        .output("q", &Operands::matrix, shape_of_matrix, DType::kInt8)
        .on_host(),
};

}  // namespace
}  // namespace paddle_tune::fp8int4
