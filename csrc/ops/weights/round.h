// round_weight: the quantiser's search, a scale group at a time, on the device that holds w.
#pragma once

#include "core/device.h"
#include "ops/weights/rounding.h"

namespace paddle_tune::weights {

// The outputs are pack_weight's inputs. A group with a weight that is not finite gets a scale of
// NaN, which that refuses.
struct RoundArgs {
  Rounding rounding;
  int64_t n, k, group_k;
  int bits, scale_channels;
  DType dtype, scale_dtype;  // The scales are float32, or bfloat16 where that holds them.
  const void* w;             // [K,N]
  uint32_t* elements;        // [N,K * bits / 32]
  void* scales;              // [N,groups()]

  PADDLE_TUNE_HOST_DEVICE int64_t groups() const { return ceil_div(k, group_k); }
};

// One channel's weights in a scale group, over `unit`.
struct Column {
  const RoundArgs& args;
  int64_t first;  // In w.
  size_t count;
  float unit = 1;

  PADDLE_TUNE_HOST_DEVICE size_t size() const { return count; }
  PADDLE_TUNE_HOST_DEVICE Lanes<1> operator[](size_t k) const { return {at(k, 0) / unit}; }
  PADDLE_TUNE_HOST_DEVICE Column divided_by(Lanes<1> units) const {
    return {args, first, count, units[0]};
  }

  // Of the channel that lies so many further on.
  PADDLE_TUNE_HOST_DEVICE float at(size_t k, int64_t channels) const {
    const int64_t index = first + k * args.n + channels;
    if (args.dtype == DType::kFloat32) return static_cast<const float*>(args.w)[index];
    const uint16_t bits = static_cast<const uint16_t*>(args.w)[index];
    return args.dtype == DType::kFloat16 ? cpu::from_float16(bits) : cpu::from_bfloat16(bits);
  }
};

PADDLE_TUNE_HOST_DEVICE inline void round_group(const RoundArgs& args, int64_t channel,
                                                int64_t group) {
  const Rounding& rounding = args.rounding;
  const int64_t first_k = group * args.group_k;
  const Column column{args, first_k * args.n + channel,
                      static_cast<size_t>(std::min(args.group_k, args.k - first_k))};
  int32_t largest = 0;
  const int64_t first_sharer = channel - channel % args.scale_channels;
  for (int64_t n = first_sharer; n < std::min(first_sharer + args.scale_channels, args.n); ++n) {
    for (size_t k = 0; k < column.size(); ++k) {
      largest = std::max(largest, cpu::magnitude_bits(column.at(k, n - channel)));
    }
  }
  const bool is_finite = largest < cpu::kInfinityBits;
  const auto round = [&](float scale) { return rounding.rounded(scale); };
  Lanes<1> scale = {is_finite ? rounding.absmax_scale(cpu::bit_cast<float>(largest), round) : 1};
  if (is_finite && rounding.searches) rounding.improve(column, scale, round);

  uint32_t* words = args.elements + (channel * args.k + first_k) * args.bits / 32;
  rounding.with_coder([&](auto code_of) {
    for (size_t k = 0; k < column.size(); ++words) {
      // A code that is not zero keeps pack_weight from taking the NaN for a group of zeros.
      uint32_t word = !is_finite;
      for (int bit = 0; bit < 32; bit += args.bits, ++k) {
        if (is_finite) word |= static_cast<uint32_t>(code_of(column.at(k, 0), scale[0])) << bit;
      }
      *words = word;
    }
  });
  const float stored = !is_finite ? NAN : std::isinf(scale[0]) ? 0 : scale[0];
  const int64_t index = channel * args.groups() + group;
  if (args.scale_dtype == DType::kFloat32) {
    static_cast<float*>(args.scales)[index] = stored;
  } else {
    static_cast<uint16_t*>(args.scales)[index] = cpu::bit_cast<uint32_t>(stored) >> 16;
  }
}

void run_on_cpu(const RoundArgs& args);
// CUDA builds only.
void run_on_gpu(const RoundArgs& args, const DeviceInfo& device, Stream stream);

}  // namespace paddle_tune::weights
