// How a kernel reads two floats of a run-time dtype. The host works it out, so that the kernel has
// each field as a constant operand.
#pragma once

#include <cstdint>

#include "core/dtype.h"

namespace paddle_tune::cuda {

struct PairLayout {
  int element_bytes;
  int second_word;                     // Its offset in bytes.
  uint32_t first_bytes, second_bytes;  // prmt's selectors, for bfloat16 and float32.
  int is_float16;

  static PairLayout of(DType dtype) {
    if (dtype == DType::kFloat32) return {4, 4, 0x3210, 0x3210, false};
    return {2, 0, 0x1044, 0x3244, dtype == DType::kFloat16};
  }
};

}  // namespace paddle_tune::cuda
