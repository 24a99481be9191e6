// Finds the int4 scales that leave the least squared error.
#pragma once

#include <algorithm>
#include <cmath>

#include "core/tensor.h"

namespace paddle_tune::fp8int4 {

constexpr int kSearchWidth = 16;  // N is a multiple of it.
constexpr int kSearchSteps = 32;

// The weight, from -8 to 7, that is nearest to a ratio w / scale.
inline float nearest_weight(float ratio) {
  constexpr float kNoFraction = 0x1.8p23f;  // A sum this large is rounded to an integer.
  return std::min(std::max(ratio, -8.0f), 7.0f) + kNoFraction - kNoFraction;
}

// Improves the scales of kSearchWidth columns of w [K,N], over the rows from k to end_k. They come
// as absmax / 7, or infinity for a column of zeros. Each is replaced only by one that `dtype` holds
// exactly and that leaves less error, which may be negative.
void search_scales(const Tensor& w, int64_t k, int64_t end_k, int64_t column, DType dtype,
                   float* scales);

}  // namespace paddle_tune::fp8int4
