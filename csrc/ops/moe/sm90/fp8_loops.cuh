// A warp's main loops for weights that are packed for fp8 x. Hopper's mma.sync has no e4m3, so both
// operands are float16, which holds them exactly.
//
// In each of these layouts lane t has k = 4t to 4t + 3 of an atom, of which the first and the third
// share a register most cheaply. So each atom of x has its even values of K first, then its odd
// ones.
#pragma once

#include "gemm/formats/mxfp4/layout.h"
#include "gemm/fragment.cuh"
#include "gemm/sm80/sixteen_bit_loops.cuh"
#include "ops/moe/sm90/params.h"

namespace paddle_tune::moe::few_tokens {

using gemm::mixed_input::kAtomSize;

__device__ __forceinline__ uint32_t float16_pair(uint16_t two_e4m3) {
  uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(two_e4m3));
  return pair;
}

// The tensor cores take q + 8 as the bits of a subnormal: the even channel's from bit 0, and the
// odd one's from bit 4. A second product, with weights of -8, takes that off and serves the zero
// points.
template <class T, int kGroupsize>
struct Int4Loop {
  // A stage goes in parts of so many groups, or their scales would spill. One load has 64 of K.
  static constexpr int kMatrices = 1, kGroups = kGroupsize == 32 ? 2 : 1;

  __device__ static void decode(uint32_t zigzag, uint32_t (&a)[4]) {
    // With m = zigzag / 2, that is m ^ 8 for an even nibble and m ^ 7 for an odd one.
    const uint32_t flips = (~zigzag & 0x11111111) + 0x77777777;
    const uint32_t codes = (zigzag >> 1 & 0x77777777) ^ flips;
#pragma unroll
    for (int i = 0; i < 4; ++i) a[i] = codes >> i / 2 * 8 & 0x000f000fu << i % 2 * 4;
  }

  // With one branch on the dtype, which leaves the products in one block for ptxas to order.
  template <class Stage>
  __device__ static void read(const Stage& stage, uint32_t array, int first_k,
                              float2 (&pairs)[kGroups][T::kStrips]) {
    const auto read_as = [&](DType dtype) {
#pragma unroll
      for (int i = 0; i < kGroups * T::kStrips; ++i) {
        pairs[i / T::kStrips][i % T::kStrips] = cuda::load_shared_pair(
            array, (first_k / kGroupsize * T::kStrips + i) * gemm::kStripChannels, dtype);
      }
    };
    if (stage.p.scale_dtype == DType::kFloat32) return read_as(DType::kFloat32);
    stage.p.scale_dtype == DType::kFloat16 ? read_as(DType::kFloat16) : read_as(DType::kBFloat16);
  }

  template <class Stage>
  __device__ static void multiply(const Stage& stage, typename T::Sums& totals) {
#pragma unroll
    for (int k = 0; k < T::kSpan; k += kGroups * kGroupsize) multiply_part(stage, k, totals);
  }

  template <class Stage>
  __device__ static void multiply_part(const Stage& stage, int first_k, typename T::Sums& totals) {
    constexpr uint32_t kMinusEights[] = {0x80088008, 0x80808080, 0x80088008, 0x80808080};
    float2 factors[kGroups][T::kStrips];
#pragma unroll
    for (float2& scales : factors[0]) scales = {1, 1};
    if (kGroups > 1 || stage.p.groupsize) read(stage, stage.scales, first_k, factors);
    uint32_t words[T::kStrips][4], x[4];
    float excess[kGroups][4] = {};
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      float sums[T::kStrips][4] = {};
#pragma unroll
      for (int k = group * kGroupsize; k < (group + 1) * kGroupsize; k += kAtomSize) {
        const int step = k / kAtomSize;
        if (step % 2 == 0) stage.load_x(x, 0, first_k + k);
        cuda::mma<T::kX>(excess[group], kMinusEights, x + step % 2 * 2);
#pragma unroll
        for (int strip = 0; strip < T::kStrips; ++strip) {
          if (step % 4 == 0) stage.load_weights(words[strip], strip, first_k + k);
          uint32_t a[4];
          decode(words[strip][step % 4], a);
          cuda::mma<T::kX>(sums[strip], a, x + step % 2 * 2);
        }
      }
#pragma unroll
      for (int strip = 0; strip < T::kStrips; ++strip) {
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[strip][i] += excess[group][i];
        const float2 scales = factors[group][strip];
        gemm::add_scaled(totals[strip][0], sums[strip], {scales.x, scales.y / 16});
      }
    }
    if (!stage.p.zero_points.data) return;
    read(stage, stage.zero_points, first_k, factors);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const float first = excess[group][0] / -8, second = excess[group][1] / -8;
      const float x_sums[] = {first, second, first, second};
#pragma unroll
      for (int strip = 0; strip < T::kStrips; ++strip) {
        gemm::add_scaled(totals[strip][0], x_sums, factors[group][strip]);
      }
    }
  }
};

// The other two formats suit the loop for 16-bit x, as its Scales and their Decode.
struct E4m3Weights {
  using Decode = E4m3Weights;
  static constexpr int kMatrices = 2, kReadK = kStageK;
  static constexpr bool kHasZeroPoints = false;

  template <class Stage>
  __device__ void read(const Stage&, int) {}
  __device__ int at(int) const { return 0; }

  __device__ static void step(const uint32_t* words, int, uint32_t (&a)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      a[i] = float16_pair(cuda::pick_bytes(words[i % 2], 0, 0x3120) >> i / 2 * 16);
    }
  }
};

// A weight fits the high byte of a float16, so its table holds those.
struct Mxfp4Weights {
  using Decode = Mxfp4Weights;
  static constexpr int kMatrices = 1, kReadK = 2 * gemm::mixed_input::kMxfp4Groupsize;
  static constexpr bool kHasZeroPoints = false;
  uint32_t exponents;  // What both groups of both channels add to the bytes of table 0.

  template <class Stage>
  __device__ void read(const Stage& stage, int index) {
    exponents = cuda::load_shared(stage.scales + 2 * index) / 2;
  }
  __device__ uint32_t at(int k) const { return exponents >> 2 * k / kReadK % 2 * 8; }

  __device__ static void step(const uint32_t* words, uint32_t exponents, uint32_t (&a)[4]) {
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const uint32_t exponent = exponents >> 16 * odd & 0xff;
      const uint32_t magnitudes =
          cuda::pick_bytes(0x1e1c1800 + exponent * 0x01010100, 0x26242220 + exponent * 0x01010101,
                           (words[0] & 0x77777777) >> 16 * odd);
      const uint32_t bytes = cuda::mask_and_set(words[0] << 4 * odd, 0x80808080, magnitudes);
      a[odd] = cuda::pick_bytes(bytes, 0, 0x2404);
      a[2 + odd] = bytes & 0xff00ff00;
    }
  }
};

struct Fp8Loops {
  template <DType>
  __device__ static float divisor(const Params& p) {
    return p.format == gemm::Format::kInt4 ? 0x1p24f : 1;
  }

  template <template <class> class Warp, class T>
  __device__ static void multiply(const Params& p, Warp<T>& warp) {
    using gemm::mixed_input::sm80::Loop;
    if (p.format == gemm::Format::kE4m3) return warp.template multiply<Loop<T, E4m3Weights>>();
    if (p.format == gemm::Format::kMxfp4) return warp.template multiply<Loop<T, Mxfp4Weights>>();
    if (p.groupsize == 32) return warp.template multiply<Int4Loop<T, 32>>();
    if (p.groupsize == 64) return warp.template multiply<Int4Loop<T, 64>>();
    warp.template multiply<Int4Loop<T, kStageK>>();
  }
};

}  // namespace paddle_tune::moe::few_tokens
