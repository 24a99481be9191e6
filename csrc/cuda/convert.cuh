// Pairs of floats to and from an element type that is known only at run time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/dtype.h"
#include "cuda/ptx.cuh"

namespace paddle_tune::cuda {

// A lane's four sums in one chunk of 8 columns of a tensor-core result.
template <int kCount>
__device__ __forceinline__ float4 chunk_of(const float (&sums)[kCount], int chunk) {
  return {sums[4 * chunk], sums[4 * chunk + 1], sums[4 * chunk + 2], sums[4 * chunk + 3]};
}

// The dtype is float16 or bfloat16; `first` takes the low half.
__device__ __forceinline__ uint32_t pack_pair(float first, float second, DType dtype) {
  uint32_t bits;
  if (dtype == DType::kFloat16) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  }
  return bits;
}

__device__ __forceinline__ float2 unpack_pair(uint32_t bits, DType dtype) {
  if (dtype == DType::kFloat16) return __half22float2(reinterpret_cast<const __half2&>(bits));
  return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xffff0000u)};
}

// Two 16-bit values whose sum is `value` to twice their precision; the larger takes the low half.
__device__ __forceinline__ uint32_t split_in_two(float value, DType dtype) {
  const float high = unpack_pair(pack_pair(value, 0, dtype), dtype).x;
  return pack_pair(high, value - high, dtype);
}

// Elements `index` (even) and `index + 1` of a float16, bfloat16 or float32 array.
__device__ __forceinline__ float2 load_shared_pair(uint32_t array, int index, DType dtype) {
  if (dtype == DType::kFloat32) return load_shared_float2(array + index * 4);
  return unpack_pair(load_shared(array + index * 2), dtype);
}

__device__ __forceinline__ float2 load_global_pair(const void* array, int64_t index, DType dtype) {
  if (dtype == DType::kFloat32) return static_cast<const float2*>(array)[index / 2];
  return unpack_pair(static_cast<const uint32_t*>(array)[index / 2], dtype);
}

}  // namespace paddle_tune::cuda
