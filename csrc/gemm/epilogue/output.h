// Where a GEMM's sums go, and the one transform that every store applies on the way.
#pragma once

#include "core/dtype.h"
#include "core/integer.h"

namespace paddle_tune::gemm {

// The operands that have a value for each channel. Every store reads them all, by this index.
enum ChannelTerm : int { kScale, kBias, kChannelTerms };

struct ChannelVector {
  const void* data;  // [experts,N], or null.
  DType dtype;
};

struct Output {
  void* data;
  ChannelVector vectors[kChannelTerms];
  const float* x_scale;  // [M], or null.
  float factor;
  int n;
  DType dtype;
  bool is_gated = false;  // `data` then has n / 2 columns: see sm90/epilogue/activate.cuh.
};

// One channel's values. A null vector leaves the default.
struct ChannelTerms {
  float values[kChannelTerms] = {1, 0};
};

// The stores unroll this, so what depends on the channel alone is computed once. A store may also
// multiply the sum by x_scale beforehand, and pass 1.
PADDLE_TUNE_HOST_DEVICE inline float transformed(const Output& out, float sum,
                                                 const ChannelTerms& channel, float x_scale) {
  return sum * x_scale * (channel.values[kScale] * out.factor) + channel.values[kBias];
}

}  // namespace paddle_tune::gemm
