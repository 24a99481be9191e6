// Weights to e4m3 on the CPU, with a scale for each block of 128 by 128, by quantize_fp8's rule.
#include "core/checks.h"
#include "core/cpu/floats.h"
#include "core/cpu/simd.h"
#include "core/cpu/threads.h"
#include "core/schema.h"
#include "gemm/block_scaled.h"
#include "ops/quantize_fp8/problem.h"

namespace paddle_tune::fp8_block {
namespace {

using gemm::block_scaled::kBlock;

struct Operands {
  Tensor w;       // [...,N,K]: float16, bfloat16 or float32
  Tensor out;     // e4m3, shaped like w
  Tensor scales;  // float32 [...,ceil(N/128),ceil(K/128)]
};

Shape out_shape(const Operands& it) { return it.w.shape; }

Shape scales_shape(const Operands& it) {
  const Shape& w = it.w.shape;
  if (w.rank() < 2) fail("w has shape ", w, ", but must be [..., N, K]");
  const int64_t n = w[w.rank() - 2], k = w.back();
  check_n(n, "w");
  check_k(k, "w");
  const Shape matrices = w.without_last().without_last();
  return matrices.with_last(blocks_in(n, kBlock)).with_last(blocks_in(k, kBlock));
}

[[noreturn]] void refuse_row(const Shape& shape, int64_t first, const float* values) {
  while (std::isfinite(*values)) ++values, ++first;
  Shape index = shape;
  for (int axis = shape.rank() - 1; axis >= 0; first /= shape[axis--]) {
    index[axis] = first % shape[axis];
  }
  fail("w", index, " is ", std::isnan(*values) ? "NaN" : "infinite",
       ", but the weights to quantise must be finite");
}

// Returns the scale of the block whose first value is `first`.
float quantize_block(const Operands& it, int64_t first, int rows, int columns) {
  const int64_t k = it.w.shape.back();
  float values[kBlock];
  int32_t absmax = cpu::magnitude_bits(quantize_fp8::kSmallestAbsmax);
  for (int64_t at = first; at < first + rows * k; at += k) {
    cpu::load_floats(it.w.data, it.w.dtype, at, columns, values);
    for (int i = 0; i < columns; ++i) absmax = std::max(absmax, cpu::magnitude_bits(values[i]));
    if (absmax >= cpu::kInfinityBits) refuse_row(it.w.shape, at, values);
  }
  const float scale = cpu::bit_cast<float>(absmax) / quantize_fp8::kLargestE4M3;
  const float inverse = 1 / scale;
  for (int64_t at = first; at < first + rows * k; at += k) {
    cpu::load_floats(it.w.data, it.w.dtype, at, columns, values);
    uint8_t* const out = static_cast<uint8_t*>(it.out.data) + at;
    for (int i = 0; i < columns; ++i) out[i] = cpu::to_e4m3(values[i] * inverse);
  }
  return scale;
}

void run(const Operands& it, const CallOptions&) {
  check_floating("w", it.w);
  check_dtype("out", it.out, {DType::kFloat8E4M3});
  check_dtype("scales", it.scales, {DType::kFloat32});
  check_shape("scales", it.scales.shape, scales_shape(it), "[..., ceil(N/128), ceil(K/128)]");
  check_shape("out", it.out.shape, it.w.shape, "that of w");
  const Placement placement = Placement::on_host("w", it.w);
  placement.check_dense("out", it.out);
  placement.check_dense("scales", it.scales);

  const int64_t n = it.w.shape[it.w.shape.rank() - 2], k = it.w.shape.back();
  const int64_t down = ceil_div(n, kBlock), across = ceil_div(k, kBlock);
  cpu::parallel_for(it.scales.shape.elements(), 4.0 * it.w.shape.elements(), [&](int64_t block) {
    const int64_t matrix = block / across / down;
    const int64_t top = block / across % down * kBlock, left = block % across * kBlock;
    cpu::run_vectorised([&] {
      static_cast<float*>(it.scales.data)[block] =
          quantize_block(it, (matrix * n + top) * k + left, std::min<int64_t>(kBlock, n - top),
                         std::min<int64_t>(kBlock, k - left));
    });
  });
}

const Schema::Registration schema =
    Describe<Operands>("quantize_fp8_blocks", run)
        .input("w", &Operands::w)
        .output("out", &Operands::out, out_shape, DType::kFloat8E4M3)
        .output("scales", &Operands::scales, scales_shape, DType::kFloat32)
        .on_host();

}  // namespace
}  // namespace paddle_tune::fp8_block
