// A format for 16-bit x in the Hopper mixed-input kernels, made from its Decode. The decode applies
// group scales and zero points, and sums stay in float32, so the main loop promotes nothing.
#pragma once

#include "gemm/formats/sm90/weights.cuh"
#include "gemm/sm90/mixed_input/adaptive_kernel.cuh"
#include "gemm/sm90/mixed_input/kernel.cuh"

namespace paddle_tune::gemm::mixed_input {

// A lane's raw scales for an integer format, with a row for each group. The kernel converts them
// every kShortestGroup values of K, and so serves longer groups too, and one scale a channel.
// One that takes zero points also serves weights without them.
template <class Decode, int kShortestGroup>
struct IntegerScales {
  using Group = typename Decode::Group;
  static constexpr int kGroupK = kShortestGroup;
  static constexpr DecodeScales kRows = {kShortestGroup, 2, 0, Decode::kHasZeroPoints};
  static constexpr int kCount = ceil_div(64, kShortestGroup);

  static constexpr DecodeScales rows(int groupsize) {
    return {groupsize, 2, 0, Decode::kHasZeroPoints};
  }

  uint32_t scales[kCount], zero_points[kCount];

  // For the 64 values of K from `k` on, of the lane's channels in an MMA tile.
  template <class S, class Stage>
  __device__ void load(const Stage& stage, int mma_tile, int k) {
    if (k % kShortestGroup) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int at = k + i * kShortestGroup;
      const int row = kShortestGroup == 128 ? at / 128 : at >> stage.group_shift;
      const int index = row * S::kChannels + mma_tile * cuda::kWgmmaRows;
      const uint32_t address = stage.lane_decode_scales + 2 * index;
      if constexpr (Decode::kHasZeroPoints) {
        scales[i] = cuda::load_shared(address);
        zero_points[i] = cuda::load_shared_two_bytes_or(stage.has_zero_points,
                                                        stage.lane_zero_points + index, 0x0808);
      } else {
        scales[i] = cuda::load_shared_or(stage.has_groups, address, Group::kNoScales);
      }
    }
  }

  __device__ Group group(int index) const {
    if constexpr (Decode::kHasZeroPoints) {
      return {scales[index], zero_points[index]};
    } else {
      return Group(scales[index]);
    }
  }
};

// Scales has the members of IntegerScales. kModes picks among the tiles.
template <Format kWeightFormat, class Decode, class Scales, int kModes>
struct SixteenBitWeights : PackedWeights<Decode::kXType, 4 * Decode::kMatrices> {
  using Base = PackedWeights<Decode::kXType, 4 * Decode::kMatrices>;
  static constexpr Format kFormat = kWeightFormat;
  static constexpr auto& kTiles = kTilesFor16Bits;
  static constexpr bool kHasZeroPoints = Decode::kHasZeroPoints, kHasRunTimeGroups = true,
                        kTakesWarpProducts = true;
  // float16 activations need their whole row for its scale.
  static constexpr bool kActivates = Decode::kXType == DType::kBFloat16;
  static constexpr int kDecodeClocks = Decode::kInstructions, kUnitXBytes = 128;
  static constexpr DecodeScales kDecodeScales = Scales::kRows;

  static constexpr DecodeScales decode_scales(int groupsize) { return Scales::rows(groupsize); }
  static constexpr float divisor(int groupsize) {
    return Decode::Group::kDivisor / (groupsize ? 1 : kLargestGroupScale);
  }
  static constexpr bool has_tile(const Tile& tile, int) { return tile.modes & kModes; }

  template <class S>
  struct Unit : Base::template Words<S, 4 * Decode::kMatrices> {
    Scales scales;
    typename Decode::Group group;

    template <class Stage>
    __device__ void load(const Stage& stage, int mma_tile, int k) {
      if (k % kUnitXBytes) return;
      Base::template Words<S, 4 * Decode::kMatrices>::load(stage, mma_tile, k);
      scales.template load<S>(stage, mma_tile, k / 2);
    }

    template <class Stage>
    __device__ void decode(const Stage&, int step, uint32_t (&a)[4]) {
      const int k = step * kAtomSize;
      if (k % Scales::kGroupK == 0) group = scales.group(k % 64 / Scales::kGroupK);
      Decode::step(this->word(step % 4 * Decode::kMatrices), group, a);
    }
  };
};

// Registers Weights<type of x> with fixed and adaptive tiles, for both types.
template <template <DType> class Weights>
bool register_for_16_bits(ScaleModes modes) {
  return register_kernels<FixedKernels, Weights<DType::kBFloat16>>(modes) &&
         register_kernels<AdaptiveKernels, Weights<DType::kBFloat16>>(modes) &&
         register_kernels<FixedKernels, Weights<DType::kFloat16>>(modes) &&
         register_kernels<AdaptiveKernels, Weights<DType::kFloat16>>(modes);
}

}  // namespace paddle_tune::gemm::mixed_input
