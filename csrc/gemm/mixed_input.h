// A mixed-input GEMM, whose weights are narrower than x and are decoded in registers, after its
// arguments were checked; and the kernel families that run it.
#pragma once

#include <cstdint>

#include "core/backend.h"
#include "gemm/epilogue/activation.h"
#include "gemm/epilogue/output.h"
#include "gemm/formats/format.h"
#include "gemm/fusion.h"
#include "gemm/routing.h"

namespace paddle_tune::gemm::mixed_input {

struct Problem {
  // M is the key's, which with experts only steers the choice of config. Offsets: see
  // offsets_key_m. Masked: expected_m, kept within 1 and an expert's rows.
  int64_t m = 0, n = 0, k = 0;  // Each below 2^31, as is a row of x. N and K are multiples of 16.
  int groupsize = 0;            // 16 to 128, or 0 for one scale a channel.
  bool zero_points = false;     // Only with scale groups.
  bool fast_accum = false;      // Only per channel: scale groups are promoted anyway.
  Format format = Format::kInt4;
  DType x_dtype = DType::kFloat8E4M3;    // Or, by format, float16 and bfloat16.
  RowLayout layout = RowLayout::kDense;  // Or masked, or offsets.
  int experts = 1;
  int64_t rows = 0;  // With experts, all the rows of x; 0 in a tuning key that is only asked about.

  // Whether `scale` has a row for each group, which multiplies the group's sum. Every other format
  // applies its group scales in the decode, and has one `scale` for each channel besides.
  bool scales_group_sums() const { return format == Format::kInt4 && groupsize > 0; }
  ExpectedRows expected_rows() const { return ExpectedRows::of(layout, m, experts); }
  int64_t x_rows() const {
    if (layout == RowLayout::kDense) return m;
    return rows ? rows : layout == RowLayout::kMasked ? m * experts : offsets_key_rows(m, experts);
  }
  int64_t x_row_bytes() const { return k * size_of(x_dtype); }
};

// Everything is dense and row-major. On a GPU, every pointer but x_scale is 16-byte aligned.
// Weights, scales, zero points and bias are stacked over the experts.
struct Args {
  Problem problem;
  const void* x = nullptr;              // [M,K]
  const void* weight = nullptr;         // As its format says.
  const void* scale = nullptr;          // [N] or [ceil(K/groupsize),N]; null stands for ones.
  const void* decode_scales = nullptr;  // A format's own group scales, or null.
  const void* zero_points = nullptr;    // As its format says, or null.
  const void* bias = nullptr;           // [N], or null.
  const float* x_scale = nullptr;       // [M], or null.
  void* out = nullptr;                  // [M,N]
  void* workspace = nullptr;            // Backend::workspace_bytes, uninitialised.
  float out_scale = 1;
  DType scale_dtype = DType::kFloat16;  // float16, bfloat16 or float32
  DType bias_dtype = DType::kBFloat16;  // likewise
  DType out_dtype = DType::kBFloat16;   // float16 or bfloat16
  bool weights_are_unsigned = false;    // For formats that have the choice.
  const int32_t* routing_values = nullptr;
  int routing_stride = 1;
  bool offsets_start_with_zero = false, zeroes_unused_rows = true;  // See Routing.
  Fusion fusion = {};  // Only what wgmma_fusion allows. The next two are read as it says.
  Activation activation = {};
  ExpertChoices choices = {};

  Routing routing() const {
    const int matrices = problem.layout == RowLayout::kMasked ? problem.experts : 1;
    return {problem.layout,    problem.experts, static_cast<int>(problem.x_rows() / matrices),
            routing_values,    routing_stride,  offsets_start_with_zero,
            zeroes_unused_rows};
  }

  // For a kernel that decodes each weight over `divisor`.
  Output output(float divisor) const {
    const ChannelVector scales{problem.scales_group_sums() ? nullptr : scale, scale_dtype};
    return {out,
            {scales, {bias, bias_dtype}},
            x_scale,
            out_scale * divisor,
            static_cast<int>(problem.n),
            out_dtype,
            fusion.activates};
  }
};

// The least time that a call's bytes take, at the 90% of the memory bus's peak that kernels reach.
inline double memory_us(const Problem& problem, const DeviceInfo& device) {
  const double weights = problem.n * (problem.k * weight_bits(problem.format) / 8.0);
  const auto [experts, rows] = problem.expected_rows();
  const double bytes = experts * (weights + rows * (problem.x_row_bytes() + 2.0 * problem.n));
  return bytes / (0.9 * device.memory_bytes_per_second) * 1e6;
}

using Family = Backend<Problem, Args>;

const Family& cpu_family();
const Family& wgmma_family();  // Hopper; only in a CUDA build.
const Family& mma_family();    // int4 on Ada and every later card; only in a CUDA build.

// As much of `wanted` as this usable config of wgmma_family does.
Fusion wgmma_fusion(const Config& config, const Problem& problem, Fusion wanted,
                    const DeviceInfo& device);

}  // namespace paddle_tune::gemm::mixed_input
