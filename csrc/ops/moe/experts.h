// One of a MoE layer's two GEMMs, whatever the format of its weights.
#pragma once

#include <memory>

#include "core/workspace.h"
#include "ops/four_bit/weights.h"

namespace paddle_tune::moe {

// Rows that are sorted by expert, and where their bfloat16 products go.
struct Rows {
  int64_t count;
  const int32_t* ends;
  const void* x;
  const float* scales;
  void* out;
};

class Experts {
 public:
  // Checks the weights. e4m3 ones are block-scaled, others are as `form` says.
  static std::unique_ptr<Experts> checked(const four_bit::Weights& weights,
                                          const four_bit::Form& form, const Placement& placement);
  virtual ~Experts() = default;

  // Looks up the grouped op's cell for this many rows, and reserves what its config needs.
  virtual void prepare(int64_t rows, int device, const CallOptions& options,
                       Workspace& workspace) = 0;
  virtual void multiply(const Rows& rows) = 0;  // No more rows than that.

  const int64_t count, n, k;
  const int x_groupsize;  // 128, or 0 for one scale a row.

 protected:
  Experts(int64_t count, int64_t n, int64_t k, int x_groupsize)
      : count(count), n(n), k(k), x_groupsize(x_groupsize) {}
};

}  // namespace paddle_tune::moe
