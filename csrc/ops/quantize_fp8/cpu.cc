// Activation quantisation on the CPU.
#include "core/cpu/floats.h"
#include "core/cpu/simd.h"
#include "core/cpu/threads.h"
#include "core/integer.h"
#include "ops/quantize_fp8/problem.h"

namespace paddle_tune::quantize_fp8 {
namespace {

constexpr int64_t kChunk = 1024;
constexpr int64_t kValuesPerTask = 1 << 15;

// Values of one row, counted as in the output.
void load_values(const Args& args, int64_t first, int64_t count, float* values) {
  if (!args.swiglu) return cpu::load_floats(args.x, args.dtype, first, count, values);
  const int64_t gates = first + first / args.k * args.k;
  float ups[kChunk];
  cpu::load_floats(args.x, args.dtype, gates, count, values);
  cpu::load_floats(args.x, args.dtype, gates + args.k, count, ups);
  for (int64_t i = 0; i < count; ++i) values[i] = args.activation(values[i], ups[i]);
}

// Quantises the values from `first` to `end`, which share a scale, and returns it.
float quantize_span(const Args& args, int64_t first, int64_t end) {
  float values[kChunk];
  int32_t absmax = cpu::magnitude_bits(kSmallestAbsmax);
  for (int64_t at = first; at < end; at += kChunk) {
    const int64_t count = std::min(kChunk, end - at);
    load_values(args, at, count, values);
    for (int64_t i = 0; i < count; ++i) {
      const int32_t magnitude = cpu::magnitude_bits(values[i]);
      const int32_t unless_nan = magnitude & -(magnitude <= cpu::kInfinityBits);
      absmax = std::max(absmax, unless_nan);
    }
  }
  const float scale = cpu::bit_cast<float>(absmax) / kLargestE4M3;
  const float inverse = 1 / scale;
  for (int64_t at = first; at < end; at += kChunk) {
    const int64_t count = std::min(kChunk, end - at);
    if (end - first > kChunk) load_values(args, at, count, values);
    uint8_t* const out = static_cast<uint8_t*>(args.out) + at;
    for (int64_t i = 0; i < count; ++i) out[i] = cpu::to_e4m3(values[i] * inverse);
  }
  return scale;
}

void quantize_rows(const Args& args, int64_t first_row, int64_t end_row) {
  const int64_t span = args.groupsize ? args.groupsize : args.k;
  float* scale = args.scales + first_row * ceil_div(args.k, span);
  for (int64_t row = first_row; row < end_row; ++row) {
    const int64_t end = (row + 1) * args.k;
    for (int64_t at = row * args.k; at < end; at += span) {
      *scale++ = quantize_span(args, at, std::min(at + span, end));
    }
  }
}

}  // namespace

void run_on_cpu(const Args& args) {
  const int64_t rows = ceil_div(kValuesPerTask, args.k);
  const int64_t m = args.real_rows ? *args.real_rows : args.m;
  cpu::parallel_for(ceil_div(m, rows), 4.0 * m * args.k, [&](int64_t task) {
    cpu::run_vectorised([&] { quantize_rows(args, task * rows, std::min((task + 1) * rows, m)); });
  });
}

}  // namespace paddle_tune::quantize_fp8
