// The 4-bit GEMMs as the dispatcher sees them: their keys, and the families that run them.
#pragma once

#include "core/dispatch.h"
#include "gemm/mixed_input.h"

namespace paddle_tune::four_bit {

// Clears the fields that mean nothing beside the others, sets those that follow, or throws.
void settle(gemm::mixed_input::Problem& problem);

struct Int4Op {
  using Problem = gemm::mixed_input::Problem;
  using Args = gemm::mixed_input::Args;
  using Families = std::vector<const gemm::mixed_input::Family*>;

  static const Families& families();
  static void check_device(const DeviceInfo& device);
  static Keys<Problem> keys();
  static void check_sizes(const Problem& problem);
  static int64_t last_rung(const Problem& problem);
};

struct GroupedInt4Op : Int4Op {
  static Keys<Problem> keys();
};

struct Mxfp4Op : Int4Op {
  static const Families& families();
  static void check_device(const DeviceInfo& device);
  static Keys<Problem> keys();
  static void check_sizes(const Problem& problem);
};

struct RoundedInt4Op : Int4Op {
  static const Families& families() { return Mxfp4Op::families(); }
  static void check_device(const DeviceInfo& device);
  static Keys<Problem> keys();
};

}  // namespace paddle_tune::four_bit
