// The steps of a MoE layer that are its own, after its arguments were checked. A choice is one of a
// token's top_k experts; it becomes one row of the GEMMs.
//
//   scatter -> gate_up GEMM -> activation -> down GEMM -> combine
//
// On a GPU the launches must follow one another in this order on one stream, since combine reads
// `rows` before it waits for the kernel just before it.
#pragma once

#include <cstdint>

#include "ops/quantize_fp8/problem.h"

namespace paddle_tune::moe {

constexpr int kLargestTopK = 64;

// Sorts the choices by expert, keeping their order within each, and writes each token into the
// rows of its choices, narrowed as quantize_fp8/problem.h says. Nothing is empty, and tokens *
// top_k is below 2^31.
struct Scatter {
  int tokens = 0, top_k = 0, experts = 0;
  int hidden = 0;                        // A multiple of 16.
  int groupsize = 0;                     // 128, or 0 for one scale a row.
  DType dtype = DType::kBFloat16;        // Of x: float16 or bfloat16.
  DType out_dtype = DType::kFloat8E4M3;  // Or that of x.
  DType id_dtype = DType::kInt32;        // or int64
  const void* x = nullptr;               // [tokens,hidden]; 16-byte aligned on a GPU
  const void* ids = nullptr;             // [tokens,top_k]
  int32_t* rows = nullptr;  // [tokens,top_k]: each choice's row, or -1 if its id is no expert's
  int32_t* ends = nullptr;  // [experts]: running totals of rows
  void* out = nullptr;      // [tokens * top_k,hidden]; the rows past the last end are unwritten
  float* scales = nullptr;  // One a row, or [rows,ceil(hidden/128)]; none for bfloat16
  // Only on a GPU, for a GEMM that gathers: each row's token. `out` and scales of groups then have
  // a row for each token, and a null `out` leaves x where it is.
  int32_t* sources = nullptr;
};

// out[t] = the sum over j, in order and in float32, of weights[t,j] * values[rows[t,j]].
//
// Without `rows` and `weights`, top_k is 1 and out[t] = values[t]. That finishes a GEMM whose
// kernel cannot add the bias or store this dtype.
struct Combine {
  int tokens = 0, top_k = 0, hidden = 0;
  DType weight_dtype = DType::kFloat32;  // or float16, or bfloat16
  DType dtype = DType::kBFloat16;        // Of out: float16, bfloat16 or float32.
  DType value_dtype = DType::kBFloat16;  // or float16; on the CPU also float32
  const int32_t* rows = nullptr;         // From Scatter. A choice without a row adds nothing.
  const void* weights = nullptr;         // [tokens,top_k]
  const int32_t* ids = nullptr;          // Scatter's, for pending scales: every id_stride-th word.
  int id_stride = 1;
  const void* values = nullptr;   // [tokens * top_k,hidden]
  void* out = nullptr;            // [tokens,hidden]; 16-byte aligned on a GPU
  quantize_fp8::Pending pending;  // Of the values. The activation step wrote its row scales.
  gemm::Routing routing;  // Of the values. It tells a row's bias; a row that is not real gets none.
};

void run_on_cpu(const Scatter& scatter);
void run_on_cpu(const Combine& combine);
// CUDA builds only.
void run_on_gpu(const Scatter& scatter, const DeviceInfo& device, Stream stream);
void run_on_gpu(const Combine& combine, const DeviceInfo& device, Stream stream);

}  // namespace paddle_tune::moe
