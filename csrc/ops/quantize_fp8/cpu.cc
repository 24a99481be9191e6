// The step that makes a GEMM's x, on the CPU.
#include "core/cpu/floats.h"
#include "core/cpu/simd.h"
#include "core/cpu/threads.h"
#include "ops/quantize_fp8/problem.h"

namespace paddle_tune::quantize_fp8 {
namespace {

constexpr int64_t kChunk = 1024;
constexpr int64_t kValuesPerTask = 1 << 15;

void load_values(const Args& args, int64_t row, int64_t column, int64_t count, float* values) {
  const int64_t columns = args.gated ? 2 * args.k : args.k;
  const auto load = [&](int64_t first, float* into) {
    cpu::load_floats(args.x, args.dtype, row * columns + first, count, into);
    finish_on_cpu(args.pending, args.routing, row, columns, first, count, into);
  };
  load(column, values);
  if (!args.gated) return;
  float ups[kChunk];
  load(args.k + column, ups);
  for (int64_t i = 0; i < count; ++i) values[i] = args.activation(values[i], ups[i]);
}

// Narrows a row's values from `first` to `end`, which share a scale, and returns it.
float narrow_span(const Args& args, int64_t row, int64_t first, int64_t end) {
  float values[kChunk];
  int32_t absmax_bits = 0;
  for (int64_t at = first; at < end; at += kChunk) {
    const int64_t count = std::min(kChunk, end - at);
    load_values(args, row, at, count, values);
    for (int64_t i = 0; i < count; ++i) {
      const int32_t magnitude = cpu::magnitude_bits(values[i]);
      const int32_t unless_nan = magnitude & -(magnitude <= cpu::kInfinityBits);
      absmax_bits = std::max(absmax_bits, unless_nan);
    }
  }
  const float absmax = cpu::bit_cast<float>(absmax_bits);
  const bool is_fp8 = args.out_dtype == DType::kFloat8E4M3;
  const float scale = is_fp8 ? std::max(absmax, kSmallestAbsmax) / kLargestE4M3
                      : args.out_dtype == DType::kFloat16 ? float16_row_scale(absmax)
                                                          : 1;
  const float inverse = 1 / scale;
  for (int64_t at = first; at < end; at += kChunk) {
    const int64_t count = std::min(kChunk, end - at);
    if (end - first > kChunk) load_values(args, row, at, count, values);
    for (int64_t i = 0; i < count; ++i) values[i] *= inverse;
    if (is_fp8) {
      uint8_t* const out = static_cast<uint8_t*>(args.out) + row * args.k + at;
      for (int64_t i = 0; i < count; ++i) out[i] = cpu::to_e4m3(values[i]);
    } else {
      cpu::store_floats(values, count, args.out, args.out_dtype, row * args.k + at);
    }
  }
  return scale;
}

void narrow_row(const Args& args, int64_t row) {
  const int64_t span = args.groupsize ? args.groupsize : args.k, spans = ceil_div(args.k, span);
  for (int64_t i = 0; i < spans; ++i) {
    const float scale = narrow_span(args, row, i * span, std::min((i + 1) * span, args.k));
    if (args.out_dtype != DType::kBFloat16) args.scales[row * spans + i] = scale;
  }
}

}  // namespace

void finish_on_cpu(const Pending& pending, const gemm::Routing& routing, int64_t row,
                   int64_t columns, int64_t column, int64_t count, float* values) {
  if (!(pending.row_scales || pending.bias) || !routing.is_real(row)) return;
  const int64_t first = routing.expert_of(row) * columns + column;
  if (pending.row_scales) {
    const float row_scale = pending.row_scales[row] * pending.factor;
    for (int64_t i = 0; i < count; ++i) {
      values[i] = values[i] * pending.channel_scales[first + i] * row_scale;
    }
  }
  for (int64_t at = 0; pending.bias && at < count; at += kChunk) {
    float bias[kChunk];
    const int64_t length = std::min(kChunk, count - at);
    cpu::load_floats(pending.bias, pending.bias_dtype, first + at, length, bias);
    for (int64_t i = 0; i < length; ++i) values[at + i] += bias[i];
  }
}

void run_on_cpu(const Args& args) {
  const int64_t rows = ceil_div(kValuesPerTask, args.k);
  cpu::parallel_for(ceil_div(args.m, rows), 4.0 * args.m * args.k, [&](int64_t task) {
    cpu::run_vectorised([&] {
      for (int64_t row = task * rows; row < std::min((task + 1) * rows, args.m); ++row) {
        if (args.routing.is_real(row)) narrow_row(args, row);
      }
    });
  });
}

}  // namespace paddle_tune::quantize_fp8
