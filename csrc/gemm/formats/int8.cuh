// 8-bit weights for fp8 x int4's Hopper kernel: see PackedInt4. Against 16-bit activations they
// take as many bytes a wgmma as int4 does against fp8, so tiles, stages and costs all carry over.
//
// As there, lane 4*g + t has channels 2g and 2g + 1 of its warp's strip. Either layout first brings
// two neighbours along K into bytes 0 and 2 of a word, and `widen` makes a pair of floats of them.
#pragma once

#include "gemm/formats/int8.h"
#include "gemm/sm90/mixed_input/cta.cuh"

namespace paddle_tune::mixed_mm {

using fp8int4::Block;
using fp8int4::WgmmaParams;

// (bits & mask) ^ flips, in one instruction.
__device__ __forceinline__ uint32_t mask_and_flip(uint32_t bits, uint32_t mask, uint32_t flips) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(bits) : "r"(mask), "r"(flips));
  return bits;
}

template <DType kDType>
struct Int8Weights {
  static constexpr bool kNeedsPromotion = false;  // 16-bit wgmma sums in float32.

  // Exact. bfloat16 gives each weight over kBFloat16Divisor.
  __device__ static uint32_t widen(uint32_t bytes, bool is_unsigned) {
    uint32_t pair;
    if constexpr (kDType == DType::kFloat16) {
      // A byte in the mantissa of 1024 counts in ones.
      const uint32_t zero = is_unsigned ? 0x64006400 : 0x64806480;
      asm("sub.f16x2 %0, %1, %2;"
          : "=r"(pair)
          : "r"(mask_and_flip(bytes, 0x00ff00ff, zero)), "r"(zero));
    } else {
      // Seven bits fit the mantissa of 0.5. The top one falls on the exponent, where it makes what
      // is to be taken off: 0.5 or 1 if signed, and else 2^-126 or 0, times 2^125.
      const uint32_t low = mask_and_flip(bytes, 0x007f007f, 0x3f003f00);
      const uint32_t top = mask_and_flip(bytes, 0x00800080, is_unsigned ? 0x00800080 : 0x3f003f00);
      asm("fma.rn.bf16x2 %0, %1, %2, %3;"
          : "=r"(pair)
          : "r"(top), "r"(is_unsigned ? 0xfe00fe00 : 0xbf80bf80), "r"(low));
    }
    return pair;
  }

  // Always accumulates.
  template <int kSign, int kSums>
  __device__ static void multiply(float (&sums)[kSums], const uint32_t (&a)[4], uint64_t x, bool) {
    static_assert(kSign == 1);
    if constexpr (kDType == DType::kFloat16) {
      cuda::wgmma_float16(sums, a, x);
    } else {
      cuda::wgmma_bfloat16(sums, a, x);
    }
  }
};

// [K,N]. A transposing ldmatrix gives a lane both its channels at two values of K.
template <DType kDType>
struct RowMajor : Int8Weights<kDType> {
  template <class S, class Move>
  __device__ static void for_each_box(const Block&, int stage, int channel, Move move) {
#pragma unroll
    for (int first = 0; first < S::kChannels; first += kBoxChannels) {
      move(first * S::kDepth / 2, cuda::Coordinates{channel + first, stage * S::kDepth / 2});
    }
  }

  template <class S>
  struct Unit {
    uint32_t words[4];

    __device__ static int offset(int strip) {
      const int lane = cuda::lane_index();
      return (strip / 8 * S::kDepth / 2 + lane) * kBoxChannels + (strip % 8 ^ lane % 8) * 16;
    }

    __device__ void load(uint32_t lane_weights, int block, int k) {
      static_assert(S::kBlocks <= 2);
      cuda::load_matrices_transposed(
          words, (lane_weights ^ block * cuda::kWgmmaRows) + k / 2 * kBoxChannels);
    }

    __device__ void decode(const WgmmaParams& p, int step, uint32_t (&a)[4]) const {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        a[i] = RowMajor::widen(words[2 * step + i / 2] >> i % 2 * 8, p.weights_are_unsigned);
      }
    }
  };
};

// [N,K]. Of a channel's 16 bytes in one step, a lane needs pairs t and t + 4, which lie in two
// words. Half the lanes read those in the other order, or their banks would conflict.
template <DType kDType>
struct Transposed : Int8Weights<kDType> {
  template <class S, class Move>
  __device__ static void for_each_box(const Block&, int stage, int channel, Move move) {
    move(0, cuda::Coordinates{stage * S::kDepth / 2, channel});
  }

  template <class S>
  struct Unit {
    static constexpr int kRowBytes = S::kDepth / 2;
    uint32_t words[2][2][2];  // By step, channel and order of reading.

    __device__ static int swizzle(int row) {
      return row % 8 * kRowBytes / cuda::kSwizzleBytes * 16;
    }

    __device__ static int offset(int strip) {
      const int lane = cuda::lane_index(), row = fp8int4::lane_channel();
      return (16 * strip + row) * kRowBytes + swizzle(row) + lane / 16 * 8 + lane % 4 / 2 * 4;
    }

    __device__ void load(uint32_t lane_weights, int block, int k) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int step = i / 4, channel = i / 2 % 2, order = i % 2;
        const int within = (k / 2 + 16 * step + 8 * order) ^ swizzle(channel);
        words[step][channel][order] = cuda::load_shared(
            (lane_weights ^ within) + (block * cuda::kWgmmaRows + channel) * kRowBytes);
      }
    }

    __device__ void decode(const WgmmaParams& p, int step, uint32_t (&a)[4]) const {
      const uint32_t low_pair = 0x100 + 0x101 * (threadIdx.x % 2 * 2 + threadIdx.x / 16 % 2 * 4);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto& [first, second] = words[step][i % 2];
        a[i] = Transposed::widen(cuda::pick_bytes(first, second, low_pair ^ i / 2 * 0x404),
                                 p.weights_are_unsigned);
      }
    }
  };
};

}  // namespace paddle_tune::mixed_mm
