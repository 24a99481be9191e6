// A warp's mma.sync main loop for float16 and bfloat16 x, in every format. The decode applies the
// group scales, so all of K goes into one sum. kernel.cuh says what T, a Stage and a Warp have.
#pragma once

#include "gemm/formats/e2m1/decode.cuh"
#include "gemm/formats/format.h"
#include "gemm/formats/int4_for_16bit/decode.cuh"
#include "gemm/formats/int8/decode.cuh"

namespace paddle_tune::gemm::mixed_input::sm80 {

// A strip's scales, read anew for every kReadK values of K. That serves any group that is no
// shorter, and weights without groups.
template <class FormatDecode, int kEveryK>
struct IntegerScales {
  using Decode = FormatDecode;
  using Group = typename Decode::Group;
  static constexpr int kReadK = kEveryK;
  Group group;

  template <class Stage>
  __device__ void read(const Stage& stage, int index) {
    if constexpr (Decode::kHasZeroPoints) {
      group = {cuda::load_shared(stage.scales + 2 * index),
               cuda::load_shared_two_bytes_or(true, stage.zero_points + index, 0)};
    } else {
      group =
          Group(stage.p.groupsize ? cuda::load_shared(stage.scales + 2 * index) : Group::kNoScales);
    }
  }
  __device__ Group at(int /*k*/) const { return group; }
};

template <DType kX, int kGroupsize>
struct E2m1Scales {
  using Decode = e2m1::Decode<kX>;
  static constexpr int kReadK = e2m1::kScaleRowK, kChannelBytes = kReadK / kGroupsize;
  uint32_t words[kChannelBytes / 2];

  template <class Stage>
  __device__ void read(const Stage& stage, int index) {
#pragma unroll
    for (int i = 0; i < kChannelBytes / 2; ++i) {
      words[i] = cuda::load_shared(stage.scales + kChannelBytes * index + 4 * i);
    }
  }
  __device__ auto at(int k) const {
    return Decode::Group::template of<kGroupsize>(words, k % kReadK / kGroupsize);
  }
};

template <class T, class Scales>
struct Loop {
  using Decode = typename Scales::Decode;
  static constexpr int kMatrices = Decode::kMatrices;
  static constexpr bool kMayHaveZeroPoints = Decode::kHasZeroPoints;

  template <class Stage>
  __device__ static void multiply(const Stage& stage, typename T::Sums& sums) {
    Scales scales[T::kStrips];
    uint32_t words[T::kStrips][4], x[T::kChunks / T::kChunksALoad][4];
#pragma unroll
    for (int k = 0; k < T::kSpan; k += kAtomSize) {
#if __CUDA_ARCH__ < 900
      // Never taken. Without it ptxas loads both halves of the span at once, and spills.
      if constexpr (T::kChunks == 8) {
        if (k == T::kSpan / 2 && stage.p.split_k == 0) return;
      }
#endif
      const int word = k / kAtomSize * kMatrices % 4;
      const int x_step = k / kAtomSize % (2 / T::kChunksALoad);
#pragma unroll
      for (int strip = 0; strip < T::kStrips; ++strip) {
        if (word == 0) stage.load_weights(words[strip], strip, k);
        if (k % Scales::kReadK == 0) scales[strip].read(stage, stage.group_index(strip, k));
      }
#pragma unroll
      for (int i = 0; i < T::kChunks / T::kChunksALoad; ++i) {
        if (x_step == 0) stage.load_x(x[i], i * T::kChunksALoad, k);
      }
#pragma unroll
      for (int strip = 0; strip < T::kStrips; ++strip) {
        uint32_t a[4];
        Decode::step(words[strip] + word, scales[strip].at(k), a);
#pragma unroll
        for (int chunk = 0; chunk < T::kChunks; ++chunk) {
          cuda::mma<T::kX>(sums[strip][chunk], a,
                           x[chunk / T::kChunksALoad] + 2 * (x_step + chunk % T::kChunksALoad));
        }
      }
    }
  }
};

struct SixteenBitLoops {
  template <DType kX, class Params>
  __device__ static float divisor(const Params& p) {
    if (p.format == Format::kE2m1) return e2m1::Decode<kX>::Group::kDivisor;
    if (p.zero_points.data) return int4_for_16bit::Decode<kX, true>::Group::kDivisor;
    const float divisor = p.format == Format::kPackedInt8
                              ? int8::Decode<kX>::Group::kDivisor
                              : int4_for_16bit::Decode<kX, false>::Group::kDivisor;
    return p.groupsize ? divisor : divisor / kLargestGroupScale;
  }

  template <class Params, template <class> class Warp, class T>
  __device__ static void multiply(const Params& p, Warp<T>& warp) {
    if (p.format == Format::kE2m1) {
      if (p.groupsize == 16) return run<E2m1Scales<T::kX, 16>>(warp);
      return run<E2m1Scales<T::kX, 32>>(warp);
    }
    if (p.format == Format::kPackedInt8) return run<IntegerScales<int8::Decode<T::kX>, 64>>(warp);
    if (p.zero_points.data) return run_int4<true>(p, warp);
    run_int4<false>(p, warp);
  }

 private:
  template <bool kZeroPoints, class Params, template <class> class Warp, class T>
  __device__ static void run_int4(const Params& p, Warp<T>& warp) {
    using Decode = int4_for_16bit::Decode<T::kX, kZeroPoints>;
    if (p.groupsize && p.groupsize < T::kSpan) return run<IntegerScales<Decode, 32>>(warp);
    run<IntegerScales<Decode, T::kSpan>>(warp);
  }

  template <class Scales, template <class> class Warp, class T>
  __device__ static void run(Warp<T>& warp) {
    warp.template multiply<Loop<T, Scales>>();
  }
};

}  // namespace paddle_tune::gemm::mixed_input::sm80
