// One GEMM of a call, whatever the packing of its weight. Every quantised op launches through it.
#pragma once

#include "ops/gemm/keys.h"
#include "ops/gemm/weight.h"
#include "ops/quantize_fp8/problem.h"

namespace paddle_tune::gemm {

// Rows of x in the dtype that the kernel takes.
struct Rows {
  const void* data = nullptr;
  const float* scales = nullptr;  // One a row, or for block-scaled weights one for each 128 values.
  Shape scale_strides = {};       // Of an expert, a row and a block, unless those are dense.
  const ExpertChoices* choices = nullptr;  // For a GEMM that gathers.
};

class Gemm {
 public:
  // Looks up the config for this many rows (masked: of one expert), and reserves what it needs.
  // `x_dtype` is that of the rows before any quantising.
  Gemm(const CheckedWeight& weight, int64_t rows, int64_t expected_m, DType x_dtype,
       Context& context);

  int64_t all_rows() const { return all_rows_; }  // Over all experts.

  // The step that makes this GEMM's x, less its input and outputs.
  quantize_fp8::Args narrowing(const Routing& routing) const;
  size_t scale_bytes(int64_t rows) const;                                          // Of that step.
  Rows narrow(const Tensor& x, const Routing& routing, void* out, float* scales);  // Runs it.

  // Whether the kernel itself can add the bias and store this dtype.
  bool finishes(DType out_dtype) const;
  // What it stores otherwise, for a last step to finish.
  DType unfinished_dtype(DType out_dtype) const;
  // `sums` has room for the output in that dtype, unless the kernel finishes.
  void multiply(const Rows& x, const Routing& routing, void* out, DType out_dtype, void* sums);

  // Inside an MLP, it stores 16-bit sums, and the next step applies what is pending.
  DType inner_dtype() const { return x_dtype == DType::kFloat16 ? x_dtype : DType::kBFloat16; }
  quantize_fp8::Pending multiply_inside(const Rows& x, Routing routing, void* sums,
                                        bool leaves_bias = false);

  // Takes on as much of `wanted` as its kernel can do, and its config chooses.
  void fuse(Fusion wanted, const Activation& activation);
  const Fusion& fusion() const { return fusion_; }
  // If it activates: makes the next GEMM's x.
  void multiply_and_activate(const Rows& x, Routing routing, void* out, float* out_scales);

  const CheckedWeight& weight;
  const DType x_dtype;  // As the kernel takes it.
  float out_scale = 1;  // Not for block-scaled weights.

 private:
  quantize_fp8::Pending pending_bias() const;
  // The kernel applies all but what is `pending`.
  void launch(const Rows& x, const Routing& routing, void* out, DType out_dtype,
              const quantize_fp8::Pending& pending = {}, float* out_scales = nullptr);

  Context& context_;
  int64_t m_, all_rows_;
  Fusion fusion_;
  Activation activation_;
  std::optional<Dispatcher<MixedInputOp>::Launcher> mixed_;
  std::optional<Dispatcher<BlockScaledOp>::Launcher> block_;
};

}  // namespace paddle_tune::gemm
