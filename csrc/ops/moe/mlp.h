// The one expert pipeline, behind quantized_mlp and both MoE ops:
//
//   rows -> gate_up GEMM -> activation -> down GEMM
//
// Where its kernel can, gate_up applies the activation as it stores: see gemm/fusion.h.
#pragma once

#include "ops/gemm/gemm.h"
#include "ops/quantize_fp8/op.h"

namespace paddle_tune::moe {

constexpr gemm::Names kGateUp = {"gate_up_codes",       "gate_up_scale", "gate_up_group_scales",
                                 "gate_up_zero_points", "gate_up_bias",  "gate_up_packing",
                                 "gate_up_groupsize"};
constexpr gemm::Names kDown = {"down_codes",       "down_scale", "down_group_scales",
                               "down_zero_points", "down_bias",  "down_packing",
                               "down_groupsize"};

// What those ops' schemas share.
struct MlpOperands : gemm::Activation {
  gemm::Weight gate_up, down;
  gemm::Names gate_up_names = kGateUp, down_names = kDown;
  std::string gate_name = "silu";
  DType out_dtype = DType::kBFloat16;
  Tensor out;
};

struct MlpWeights {
  // Checks their shapes, also against each other.
  MlpWeights(const MlpOperands& operands, gemm::RowLayout layout);
  // Checks the rest, and gives the placement for the call's other tensors.
  Placement check_tensors() const;

  gemm::CheckedWeight gate_up, down;
  gemm::Activation activation;
};

class Mlp {
 public:
  // For this many rows (masked: of one expert). `may_gather` offers gate_up a MoE layer's choices.
  Mlp(const MlpWeights& weights, int64_t rows, int64_t expected_m, DType x_dtype, bool may_gather,
      Context& context);
  // Makes room for this many of the first GEMM's rows, and for the second GEMM's sums over what is
  // no longer read by then.
  void reserve(int64_t x_rows, size_t sum_bytes);

  void* x() { return at(0); }
  float* x_scales() { return sums_ > x_scales_ ? static_cast<float*>(at(x_scales_)) : nullptr; }
  int32_t* sources() {
    return gate_up.fusion().gathers ? static_cast<int32_t*>(at(sources_)) : nullptr;
  }
  void* down_sums() { return at(0); }

  // Runs the first GEMM and the activation, and gives the second GEMM's rows.
  gemm::Rows activate(const gemm::Rows& x, const gemm::Routing& routing);

  gemm::Gemm gate_up, down;

 private:
  void* at(size_t offset) { return context_.workspace.data<char>(shared_) + offset; }

  gemm::Activation activation_;
  Context& context_;
  size_t sources_ = 0, x_scales_ = 0, sums_ = 0;
  Workspace::Part shared_, hidden_, hidden_scales_;
};

template <class Operands>
void describe_weights(Describe<Operands>& op) {
  gemm::describe_tensors<Operands>(op, kGateUp, &Operands::gate_up);
  gemm::describe_tensors<Operands>(op, kDown, &Operands::down);
  op.input(kGateUp.bias, within(&Operands::gate_up, &gemm::Weight::bias))
      .input(kDown.bias, within(&Operands::down, &gemm::Weight::bias));
  gemm::describe_attributes<Operands>(op, kGateUp, &Operands::gate_up);
  gemm::describe_attributes<Operands>(op, kDown, &Operands::down);
}

template <class Operands>
Describe<Operands> describe_output(Describe<Operands> op, Shape (*shape)(const Operands&)) {
  return quantize_fp8::with_activation(op.attribute("gate", &Operands::gate_name))
      .dtype_choice("out_dtype", &Operands::out_dtype,
                    {DType::kBFloat16, DType::kFloat16, DType::kFloat32})
      .output("out", &Operands::out, shape, &Operands::out_dtype)
      .looks_up_configs();
}

}  // namespace paddle_tune::moe
