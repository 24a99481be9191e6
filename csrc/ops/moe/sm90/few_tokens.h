// A MoE layer of few tokens, where launches would cost more than the work.
// It is two kernels, with no sort, scatter or combine, and no config:
//
//   gate_up   a CTA makes 16 activations for the choices of one expert, from x as it lies
//   down      a CTA makes 16 channels of every token, from all the chosen experts
//
// float16 activations get their row scales from a third launch in between. For weights that are
// packed for fp8 x, each CTA quantises the rows that it reads.
#pragma once

#include "ops/moe/mlp.h"

namespace paddle_tune::moe {

// After the arguments were checked; nothing is empty. Does nothing and returns false unless these
// kernels take the call, and are the faster way.
bool run_few_tokens(const MlpWeights& weights, const Tensor& x, const Tensor& topk_ids,
                    const Tensor& topk_weights, const Tensor& out, Context& context);

}  // namespace paddle_tune::moe
