#include "gemm/formats/channels.h"

#include "core/cpu/floats.h"
#include "core/cpu/simd.h"

namespace paddle_tune::gemm {
namespace {

uint8_t* row_of(const Matrix& matrix, int64_t channel) {
  return static_cast<uint8_t*>(matrix.codes) + channel * matrix.k;
}

void read_codes(const Packing& packing, const Matrix& matrix, int64_t channel, int64_t k,
                int64_t count, uint8_t* even, uint8_t* odd) {
  if (packing.code_layout) {
    return packing.code_layout->read(matrix.codes, matrix.k, channel, k, count, even, odd);
  }
  std::copy_n(row_of(matrix, channel) + k, count, even);
  std::copy_n(row_of(matrix, channel + 1) + k, count, odd);
}

void decode(const Packing& packing, Group group, const uint8_t* __restrict codes, int count,
            float* __restrict values) {
  if (packing.element == Element::kE4m3)
    return cpu::load_e4m3(codes, 0, count, group.scale, values);
  if (packing.element == Element::kE2m1) {
    for (int i = 0; i < count; ++i) values[i] = from_e2m1(codes[i]) * group.scale;
    return;
  }
  const int zero = packing.zero_code() + group.zero;
  for (int i = 0; i < count; ++i) values[i] = (codes[i] - zero) * group.scale + group.offset;
}

}  // namespace

void pack_pair(const Packing& packing, Channel* pair, const Matrix& matrix) {
  for (Channel* channel : {pair, pair + 1}) {
    if (matrix.groupsize) {
      packing.write_groups(*channel, matrix);
    } else if (matrix.scale) {
      const float scale = channel->groups[0].scale * channel->scale;
      cpu::store_floats(&scale, 1, matrix.scale, matrix.scale_dtype, channel->index);
    }
    if (!packing.code_layout) std::copy_n(channel->codes, matrix.k, row_of(matrix, channel->index));
  }
  if (!packing.code_layout || !matrix.codes) return;
  cpu::run_vectorised([&] {
    packing.code_layout->write(matrix.codes, matrix.k, pair->index, pair[0].codes, pair[1].codes);
  });
}

void unpack_pair(const Packing& packing, const Matrix& matrix, Channel* pair) {
  cpu::run_vectorised(
      [&] { read_codes(packing, matrix, pair->index, 0, matrix.k, pair[0].codes, pair[1].codes); });
  for (Channel* channel : {pair, pair + 1}) {
    if (matrix.scale && packing.has_channel_scale(matrix.groupsize)) {
      float& scale = matrix.groupsize ? channel->scale : channel->groups[0].scale;
      cpu::load_floats(matrix.scale, matrix.scale_dtype, channel->index, 1, &scale);
    }
    for (int64_t group = 0; matrix.groupsize && group < matrix.groups(); ++group) {
      channel->groups[group] = packing.read_group(matrix, channel->index, group);
    }
  }
}

void decode_pair(const Packing& packing, const Matrix& matrix, int64_t channel, int64_t k,
                 int count, float* values) {
  cpu::run_vectorised([&] {
    uint8_t codes[2][kMostDecoded];
    read_codes(packing, matrix, channel, k, count, codes[0], codes[1]);
    const int step = matrix.groupsize ? matrix.groupsize : count;
    for (int odd = 0; odd < 2; ++odd, values += count) {
      for (int64_t at = 0, group = k / step; at < count; at += step, ++group) {
        const int length = std::min<int>(step, count - at);
        if (packing.decode_group) {
          packing.decode_group(matrix, channel + odd, group, codes[odd] + at, length, values + at);
        } else {
          decode(packing,
                 matrix.groupsize ? packing.read_group(matrix, channel + odd, group) : Group{},
                 codes[odd] + at, length, values + at);
        }
      }
    }
  });
}

}  // namespace paddle_tune::gemm
