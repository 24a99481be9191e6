// One block-scaled fp8 GEMM after its arguments were checked, and the kernel families that run it.
#pragma once

#include <cstdint>
#include <optional>

#include "core/backend.h"
#include "core/dtype.h"
#include "gemm/epilogue/activation.h"
#include "gemm/fusion.h"
#include "gemm/routing.h"

namespace paddle_tune::gemm::block_scaled {

constexpr int kBlock = 128;  // The side of a scale block.

using Layout = RowLayout;

struct Problem {
  Layout layout = Layout::kDense;
  // The M of the op-config key, which only steers the choice of config. Dense: the rows.
  // Contiguous: ceil(rows / experts). Masked: expected_m, kept within 1 and Args::rows.
  // Offsets: see offsets_key_m.
  int64_t m = 0;
  int64_t n = 0, k = 0;  // Multiples of 16.
  int experts = 1;
};

// lhs, rhs, rhs_scales and out are dense and row-major. On a GPU, lhs, rhs and out are 16-byte
// aligned, and rows * experts and n * experts are below 2^31.
struct Args {
  Problem problem;
  int64_t rows = 0;           // Of lhs; masked: of one expert.
  const void* lhs = nullptr;  // e4m3 [rows,K]; masked: [experts,rows,K]
  const void* rhs = nullptr;  // e4m3 [experts,N,K]
  const float* lhs_scales = nullptr;
  int64_t scale_expert_stride = 0, scale_row_stride = 0, scale_block_stride = 0;  // In floats.
  const float* rhs_scales = nullptr;   // [experts,ceil(N/128),ceil(K/128)]
  void* out = nullptr;                 // With the rows of lhs and N columns.
  DType out_dtype = DType::kBFloat16;  // Or float16; or float32 on the CPU.
  // Contiguous: m_indices. A block of 128 rows belongs to the expert of its first row, and is
  // skipped if there is no such expert. Masked: masked_m, each clamped to 0..rows.
  // Offsets: where each expert's rows end. The output of padding rows is unspecified.
  const int32_t* routing = nullptr;
  int routing_stride = 1;  // These are as in Routing.
  bool offsets_start_with_zero = false, zeroes_unused_rows = true;

  // Only if wgmma_fusion activates. The first N/2 channels are gates. `out` is then e4m3 with N/2
  // columns, narrowed as ops/quantize_fp8/problem.h says, and only an expert's rows get scales.
  std::optional<Activation> activation = std::nullopt;
  float* out_scales = nullptr;  // Dense, with the rows of `out` and N/256 columns.
  // Only if it gathers. Row i is then row sources[i] of lhs and lhs_scales, which must exist if
  // row i is an expert's. `rows` counts the sources.
  const int32_t* sources = nullptr;
};

using Family = Backend<Problem, Args>;

const Family& cpu_family();
const Family& wgmma_family();  // Hopper; only in a CUDA build.

// As much of `wanted` as this usable config of wgmma_family does. That may be on another tile.
Fusion wgmma_fusion(const Config& config, const Problem& problem, Fusion wanted,
                    const Activation& activation, const DeviceInfo& device);

}  // namespace paddle_tune::gemm::block_scaled
