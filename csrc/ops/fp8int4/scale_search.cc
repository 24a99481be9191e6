#include "ops/fp8int4/scale_search.h"

#include <array>
#include <vector>

#include "core/cpu/floats.h"
#include "core/cpu/simd.h"

namespace paddle_tune::fp8int4 {
namespace {

// One value for each column. The weights are in units of absmax / 7, so no square overflows.
using Row = std::array<float, kSearchWidth>;
using Rows = std::vector<Row>;

// Long columns do best with more clipping than scale groups do.
float last_multiplier(size_t rows) { return rows <= 128 ? 1.5f : 3.0f; }

// Each multiplier rounds w to some q. For that q the best scale is w.q / q.q, which takes
// (w.q)^2 / q.q off the squared error, so a few steps stand for a fine grid.
Row best_scales(const Rows& rows) {
  Row best = {}, best_gain = {};
  for (int step = 0; step < kSearchSteps; ++step) {
    // The sign decides which end of the column gets -8.
    const float size = std::pow(last_multiplier(rows.size()), step / 2 / (kSearchSteps / 2 - 1.0f));
    const float multiplier = step % 2 ? -size : size;
    Row wq = {}, qq = {};
    for (const Row& row : rows) {
#pragma GCC unroll 1  // Else it is unrolled before it can be vectorised.
      for (int i = 0; i < kSearchWidth; ++i) {
        const float q = nearest_weight(row[i] * multiplier);
        wq[i] += row[i] * q;
        qq[i] += q * q;
      }
    }
    for (int i = 0; i < kSearchWidth; ++i) {
      const float scale = wq[i] / std::max(qq[i], 1.0f), gain = scale * wq[i];
      best[i] = gain > best_gain[i] ? scale : best[i];
      best_gain[i] = std::max(gain, best_gain[i]);
    }
  }
  return best;
}

Row squared_errors(const Rows& rows, const Row& scales) {
  Row errors = {};
  for (const Row& row : rows) {
#pragma GCC unroll 1
    for (int i = 0; i < kSearchWidth; ++i) {
      const float error = row[i] - nearest_weight(row[i] / scales[i]) * scales[i];
      errors[i] += error * error;
    }
  }
  return errors;
}

}  // namespace

void search_scales(const Tensor& w, int64_t k, int64_t end_k, int64_t column, DType dtype,
                   float* scales) {
  Rows rows(end_k - k);
  cpu::run_vectorised([&] {
    for (Row& row : rows) {
      cpu::load_floats(w.data, w.dtype, k++ * w.shape[1] + column, kSearchWidth, row.data());
      for (int i = 0; i < kSearchWidth; ++i) row[i] /= scales[i];
    }
    Row found = best_scales(rows), stored, relative, ones;
    for (int i = 0; i < kSearchWidth; ++i) found[i] *= scales[i];
    cpu::store_floats(found.data(), kSearchWidth, stored.data(), dtype, 0);
    cpu::load_floats(stored.data(), dtype, 0, kSearchWidth, found.data());
    for (int i = 0; i < kSearchWidth; ++i) relative[i] = found[i] / scales[i];
    ones.fill(1);
    // A scale that overflowed, or one of a column of zeros, has an error of NaN and so loses.
    const Row before = squared_errors(rows, ones), after = squared_errors(rows, relative);
    for (int i = 0; i < kSearchWidth; ++i) scales[i] = after[i] < before[i] ? found[i] : scales[i];
  });
}

}  // namespace paddle_tune::fp8int4
