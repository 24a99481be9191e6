#include "ops/fp8int4/weights.h"

#include <cmath>

#include "core/checks.h"
#include "core/cpu/floats.h"
#include "core/cpu/simd.h"
#include "core/cpu/threads.h"
#include "gemm/formats/int4.h"
#include "ops/fp8int4/scale_search.h"

namespace paddle_tune::fp8int4 {
namespace {

using namespace gemm::mixed_input;

constexpr int kPanelWidth = 1024;  // A page of float32, so that the prefetcher follows each row.
constexpr int kPanelHeight = 256;  // For packing alone.
constexpr int kSearchPanelWidth = 128;  // Narrow, so that a small layer fills many threads.
constexpr float kLargestWeight = 7;

// Some rows and columns of a [K,N] matrix: one task.
struct Panel {
  int64_t k, end_k, column;
  int columns;
  int64_t expert;  // -1 for a single matrix.
};

// The panel's expert's part of a tensor, if there is a stack of them.
Tensor part_of(Tensor tensor, const Panel& panel) {
  if (panel.expert < 0) return tensor;
  tensor.shape = Shape(tensor.shape.begin() + 1, tensor.shape.rank() - 1);
  tensor.strides = {};
  tensor.data = static_cast<char*>(tensor.data) +
                panel.expert * tensor.shape.elements() * size_of(tensor.dtype);
  return tensor;
}

// Of [K,N] or [E,K,N].
int64_t k_of(const Shape& shape) { return shape[shape.rank() - 2]; }
Shape experts_of(const Shape& shape) { return shape.without_last().without_last(); }

template <class Task>
void for_each_panel(const Shape& k_by_n, int64_t height, const Task& task,
                    int64_t width = kPanelWidth, double work_per_weight = 4) {
  const int64_t k = k_of(k_by_n), n = k_by_n.back(), across = ceil_div(n, width);
  const int64_t panels = ceil_div(k, height) * across, experts = experts_of(k_by_n).elements();
  cpu::parallel_for(experts * panels, work_per_weight * k_by_n.elements(), [&](int64_t index) {
    const int64_t top = index % panels / across * height, left = index % across * width;
    const int64_t expert = k_by_n.rank() == 3 ? index / panels : -1;
    try {
      task(Panel{top, std::min(top + height, k), left, static_cast<int>(std::min(width, n - left)),
                 expert});
    } catch (const ValueError& error) {
      if (expert < 0) throw;
      fail("in expert ", expert, ", ", error.what());
    }
  });
}

// load_row(k, q) writes one row of the panel's weights.
template <class LoadRow>
void pack_panel(const Panel& panel, const Tensor& weight, const LoadRow& load_row) {
  // encode_nibble without its branch.
  const auto code = [](int8_t q) -> uint8_t { return (q * 2) ^ (q >> 7); };
  const int pairs_across = panel.columns / 2;
  for (int64_t k = panel.k; k < panel.end_k; k += kAtomSize) {
    uint8_t pairs[kAtomSize][kPanelWidth / 2];
    for (int row = 0; row < kAtomSize; ++row) {
      int8_t q[kPanelWidth];
      load_row(k + row, q);
      for (int i = 0; i < pairs_across; ++i)
        pairs[row][i] = code(q[2 * i]) | code(q[2 * i + 1]) << 4;
    }
    for (int i = 0; i < pairs_across; ++i) {
      uint8_t* const run = static_cast<uint8_t*>(weight.data) +
                           byte_offset(k, panel.column + 2 * i, weight.shape[1]);
      for (int row = 0; row < kAtomSize; ++row) run[row] = pairs[row][i];
    }
  }
}

// As magnitude_bits, so that a NaN wins.
void find_absmax(const Tensor& w, const Panel& panel, int32_t* absmax) {
  std::fill_n(absmax, panel.columns, 0);
  for (int64_t k = panel.k; k < panel.end_k; ++k) {
    float row[kPanelWidth];
    cpu::load_floats(w.data, w.dtype, k * w.shape[1] + panel.column, panel.columns, row);
    for (int i = 0; i < panel.columns; ++i) {
      absmax[i] = std::max(absmax[i], cpu::magnitude_bits(row[i]));
    }
  }
}

[[noreturn]] void refuse_column(const Tensor& w, const Panel& panel, int64_t column, float absmax,
                                DType scale_dtype) {
  for (int64_t k = panel.k; k < panel.end_k; ++k) {
    float value;
    cpu::load_floats(w.data, w.dtype, k * w.shape[1] + column, 1, &value);
    if (!std::isfinite(value)) {
      fail("w[", k, ", ", column, "] is ", std::isnan(value) ? "NaN" : "infinite",
           ", but the weights to quantise must be finite");
    }
  }
  fail("column ", column, " of w reaches ", absmax, ", so its scale overflows ",
       name_of(scale_dtype), "; use a scale_dtype of bfloat16 or float32");
}

// Stores absmax / 7, and gives what to divide the weights by.
void store_absmax_scales(const Tensor& w, const Panel& panel, const Tensor& scale,
                         int64_t first_scale, float* divisor) {
  int32_t absmax[kPanelWidth];
  cpu::run_vectorised([&] { find_absmax(w, panel, absmax); });

  for (int i = 0; i < panel.columns; ++i) {
    divisor[i] = cpu::bit_cast<float>(absmax[i]) / kLargestWeight;
  }
  // Weights are divided by the scale as it is stored, after rounding.
  cpu::store_floats(divisor, panel.columns, scale.data, scale.dtype, first_scale);
  cpu::load_floats(scale.data, scale.dtype, first_scale, panel.columns, divisor);
  for (int i = 0; i < panel.columns; ++i) {
    if (!std::isfinite(divisor[i])) {
      refuse_column(w, panel, panel.column + i, cpu::bit_cast<float>(absmax[i]), scale.dtype);
    }
    // Past this, the largest weight would be clipped by more than half a step, or be lost.
    const float largest = cpu::bit_cast<float>(absmax[i]);
    if (largest > (kLargestWeight + 0.5f) * divisor[i]) {
      fail("w[", panel.k, ':', panel.end_k, ", ", panel.column + i, "] reaches only ", largest,
           ", so its scale underflows ", name_of(scale.dtype), "; ",
           scale.dtype == DType::kFloat16 ? "use a scale_dtype of bfloat16 or float32, or " : "",
           "set such weights to zero");
    }
    if (divisor[i] == 0) divisor[i] = INFINITY;  // Gives weights of zero.
  }
}

void quantize_by_absmax(const Tensor& w, const Panel& panel, const Tensor& weight,
                        const Tensor& scale, int64_t first_scale) {
  float divisor[kPanelWidth];
  store_absmax_scales(w, panel, scale, first_scale, divisor);
  cpu::run_vectorised([&] {
    pack_panel(panel, weight, [&](int64_t k, int8_t* __restrict q) {
      // Adding 0.5 itself would carry the float just below 0.5 up to 1.
      constexpr float kJustBelowHalf = 0.49999997f;
      const int columns = panel.columns;
      float row[kPanelWidth];
      cpu::load_floats(w.data, w.dtype, k * w.shape[1] + panel.column, columns, row);
      for (int i = 0; i < columns; ++i) {
        const float ratio = row[i] / divisor[i];
        const int rounded = static_cast<int>(ratio + std::copysign(kJustBelowHalf, ratio));
        q[i] = std::clamp<int>(rounded, -kLargestWeight, kLargestWeight);
      }
    });
  });
}

void quantize_by_mse(const Tensor& w, const Panel& panel, const Tensor& weight, const Tensor& scale,
                     int64_t first_scale) {
  float divisor[kSearchPanelWidth], row[kSearchPanelWidth];
  const int columns = panel.columns;
  store_absmax_scales(w, panel, scale, first_scale, divisor);
  for (int i = 0; i < columns; i += kSearchWidth) {
    search_scales(w, panel.k, panel.end_k, panel.column + i, scale.dtype, divisor + i);
  }
  for (int i = 0; i < columns; ++i) row[i] = std::isinf(divisor[i]) ? 0 : divisor[i];
  cpu::store_floats(row, columns, scale.data, scale.dtype, first_scale);
  cpu::run_vectorised([&] {
    pack_panel(panel, weight, [&](int64_t k, int8_t* __restrict q) {
      cpu::load_floats(w.data, w.dtype, k * w.shape[1] + panel.column, columns, row);
      for (int i = 0; i < columns; ++i) q[i] = nearest_weight(row[i] / divisor[i]);
    });
  });
}

void check_range(const Tensor& q, const Panel& panel) {
  for (int64_t k = panel.k; k < panel.end_k; ++k) {
    const int8_t* const row = static_cast<const int8_t*>(q.data) + k * q.shape[1] + panel.column;
    const auto excess = [row](int i) -> uint8_t { return (row[i] + 8) & 0xf0; };
    uint8_t any = 0;
    for (int i = 0; i < panel.columns; ++i) any |= excess(i);
    for (int i = 0; any && i < panel.columns; ++i) {
      if (!excess(i)) continue;
      fail("q[", k, ", ", panel.column + i, "] is ", int{row[i]}, ", but must be from -8 to 7");
    }
  }
}

Shape packed_shape_of(const char* name, const Shape& k_by_n) {
  if (k_by_n.rank() != 3) check_rank(name, k_by_n, 2, "[K, N] or [E, K, N]");
  check_k(k_of(k_by_n), name);
  check_n(k_by_n.back(), name);
  return experts_of(k_by_n).with_last(blocks_in(k_by_n.back(), 2)).with_last(k_of(k_by_n));
}

// Checks a [K,N] matrix against its packed form.
Placement check_pair(const char* name, const Tensor& matrix, const Tensor& weight) {
  check_dtype("weight", weight, {DType::kInt8});
  check_shape("weight", weight.shape, packed_shape_of(name, matrix.shape), "[N/2, K]");
  const Placement placement = Placement::on_host(name, matrix);
  placement.check_dense("weight", weight);
  return placement;
}

}  // namespace

Shape packed_shape(const Shape& k_by_n) { return packed_shape_of("the weights", k_by_n); }

Shape unpacked_shape(const Shape& packed, const char* name) {
  if (packed.rank() != 3) check_rank(name, packed, 2, "[N/2, K] or [E, N/2, K]");
  const int64_t pairs = packed[packed.rank() - 2], n = pairs < 0 ? kUnknownSize : 2 * pairs;
  check_k(packed.back(), name);
  check_n(n, name);
  return experts_of(packed).with_last(packed.back()).with_last(n);
}

Shape scale_shape(const Shape& k_by_n, int groupsize) {
  packed_shape(k_by_n);
  Shape shape = experts_of(k_by_n);
  if (checked_groupsize(groupsize)) shape.push_back(blocks_in(k_of(k_by_n), groupsize));
  return shape.with_last(k_by_n.back());
}

int checked_groupsize(int groupsize) {
  if (groupsize == -1 || groupsize == 0) return 0;
  if (groupsize == 32 || groupsize == 64 || groupsize == 128) return groupsize;
  fail("groupsize is ", groupsize, ", but must be 32, 64, 128, or -1 for one scale a channel");
}

void quantize(const Tensor& w, int groupsize, Method method, const Tensor& weight,
              const Tensor& scale) {
  check_floating("w", w);
  check_floating("scale", scale);
  check_pair("w", w, weight).check_dense("scale", scale);
  const bool grouped = checked_groupsize(groupsize) != 0;
  check_shape("scale", scale.shape, scale_shape(w.shape, groupsize),
              grouped ? "[ceil(K/groupsize), N]" : "[N]");
  const int64_t height = grouped ? groupsize : k_of(w.shape);
  const auto quantize_panel = method == Method::kMse ? quantize_by_mse : quantize_by_absmax;
  const auto task = [&](const Panel& panel) {
    quantize_panel(part_of(w, panel), panel, part_of(weight, panel), part_of(scale, panel),
                   panel.k / height * w.shape.back() + panel.column);
  };
  if (method == Method::kAbsmax) return for_each_panel(w.shape, height, task);
  for_each_panel(w.shape, height, task, kSearchPanelWidth, 8 * kSearchSteps);
}

void pack(const Tensor& q, const Tensor& weight) {
  check_dtype("q", q, {DType::kInt8});
  check_pair("q", q, weight);
  for_each_panel(q.shape, kPanelHeight, [&](const Panel& panel) {
    const Tensor own = part_of(q, panel);
    check_range(own, panel);
    pack_panel(panel, part_of(weight, panel), [&](int64_t k, int8_t* row) {
      std::copy_n(static_cast<const int8_t*>(own.data) + k * own.shape[1] + panel.column,
                  panel.columns, row);
    });
  });
}

void unpack(const Tensor& weight, const Tensor& q) {
  check_dtype("q", q, {DType::kInt8});
  check_shape("q", q.shape, unpacked_shape(weight.shape), "[K, N]");
  check_pair("q", q, weight);
  const int64_t total_k = k_of(q.shape), n = q.shape.back();
  for_each_panel(q.shape, kPanelHeight, [&](const Panel& panel) {
    const auto* const packed = static_cast<const uint8_t*>(part_of(weight, panel).data);
    auto* const matrix = static_cast<int8_t*>(part_of(q, panel).data);
    for (int64_t k = panel.k; k < panel.end_k; k += kAtomSize) {
      for (int64_t column = panel.column; column < panel.column + panel.columns; column += 2) {
        const uint8_t* const run = packed + byte_offset(k, column, total_k);
        int8_t* pair = matrix + k * n + column;
        for (int row = 0; row < kAtomSize; ++row, pair += n) {
          pair[0] = decode_nibble(run[row] & 15);
          pair[1] = decode_nibble(run[row] >> 4);
        }
      }
    }
  });
}

}  // namespace paddle_tune::fp8int4
