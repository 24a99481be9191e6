// MXFP4 weights, from the form that checkpoints store to that of gemm/formats/mxfp4.h.
#include <array>
#include <cmath>
#include <cstring>

#include "core/cpu/threads.h"
#include "core/schema.h"
#include "gemm/formats/int4.h"
#include "ops/mxfp4/shapes.h"

namespace paddle_tune::mxfp4 {
namespace {

using namespace gemm::mixed_input;

constexpr int kGroupBytes = kMxfp4Groupsize / 2;
constexpr int kExponentBias = 127, kNanExponent = 255;
// A channel's scale is 2 to the power of its first table's exponent plus this.
constexpr int kScaleShift = kMxfp4UnitTable - kExponentBias;
constexpr int kLeastFirstExponent = -126 - kScaleShift;  // Keeps the scale a normal float32.

struct Operands {
  Tensor codes;          // uint8 [...,N,K/2]: e2m1, with an even k in the low nibble
  Tensor exponents;      // uint8 [...,N,K/32]: e8m0
  Tensor weight;         // int8 [...,N/2,K]
  Tensor table_offsets;  // uint8 [...,ceil(K/64),N,2]
  Tensor scale;          // float32 [...,N]
  bool round_small_groups = false;
};

int64_t k_of(const Shape& codes) { return codes.back() < 0 ? kUnknownSize : 2 * codes.back(); }

Shape scale_shape(const Operands& it) {
  const Shape& codes = it.codes.shape;
  if (codes.rank() < 2) fail("codes has shape ", codes, ", but must be [..., N, K/2]");
  const Shape channels = codes.without_last();
  check_limit('K', codes.back(), "codes");
  check_whole_groups(k_of(codes), "codes");
  check_k(k_of(codes), "codes");
  check_n(channels.back(), "codes");
  check_shape("exponents", it.exponents.shape,
              channels.with_last(blocks_in(k_of(codes), kMxfp4Groupsize)), "[..., N, K/32]");
  return channels;
}

Shape weight_shape(const Operands& it) {
  const Shape channels = scale_shape(it);
  const Shape pairs = channels.without_last().with_last(blocks_in(channels.back(), 2));
  return pairs.with_last(k_of(it.codes.shape));
}

Shape offsets_shape(const Operands& it) {
  const Shape channels = scale_shape(it);
  return table_offsets_shape(channels, k_of(it.codes.shape));
}

// For each of the four bytes that make a word, its bits there: two of the even channel, then two
// of the odd one.
constexpr auto kWordBits = [] {
  std::array<std::array<uint32_t, 256>, 4> bits = {};
  for (int place = 0; place < 4; ++place) {
    for (int byte = 0; byte < 256; ++byte) {
      const int j = place % 2 * 2;
      bits[place][byte] =
          mxfp4_bits(byte & 15, j, place / 2) | mxfp4_bits(byte >> 4, j + 1, place / 2);
    }
  }
  return bits;
}();

bool is_zero(const uint8_t* group) {
  uint8_t any = 0;
  for (int i = 0; i < kGroupBytes; ++i) any |= group[i];
  return (any & 0x77) == 0;
}

// The code nearest to this one's value over 2^shift. A tie goes to the even one.
uint8_t shrunk(int code, int shift) {
  constexpr float kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  const float twice = std::ldexp(kMagnitudes[code & 7], 1 - shift);
  int nearest = 0;
  for (; nearest < 7; ++nearest) {
    const float twice_middle = kMagnitudes[nearest] + kMagnitudes[nearest + 1];
    if (twice < twice_middle || (twice == twice_middle && nearest % 2 == 0)) break;
  }
  return (code & 8) | nearest;
}

class Packer {
 public:
  explicit Packer(const Operands& operands)
      : it_(operands),
        n_(operands.scale.shape.back()),
        k_(operands.weight.shape.back()),
        groups_(k_ / kMxfp4Groupsize) {}

  // Channels are counted through all the matrices, whose strips follow one another.
  void pack_strip(int64_t first_channel) const {
    std::vector<uint8_t> pair(k_);
    uint8_t *const even = pair.data(), *const odd = even + k_ / 2;
    for (int64_t channel = first_channel; channel < first_channel + kAtomSize; channel += 2) {
      std::copy_n(static_cast<const uint8_t*>(it_.codes.data) + channel * k_ / 2, k_, even);
      choose_tables(channel, even);
      choose_tables(channel + 1, odd);
      char* const words = static_cast<char*>(it_.weight.data) + byte_offset(0, channel, k_);
      for (int64_t k = 0; k < k_; k += 4) {
        const uint32_t word = kWordBits[0][even[k / 2]] | kWordBits[1][even[k / 2 + 1]] |
                              kWordBits[2][odd[k / 2]] | kWordBits[3][odd[k / 2 + 1]];
        std::memcpy(words + k / kAtomSize * kAtomBytes + k % kAtomSize, &word, sizeof word);
      }
    }
  }

 private:
  std::string name_of_channel(int64_t channel) const {
    if (it_.scale.shape.rank() == 1) return concat("channel ", channel);
    return concat("channel ", channel % n_, " of expert ", channel / n_);
  }

  // The exponent that the channel's first table stands for. The largest gets the last table.
  int first_exponent(int64_t channel, const uint8_t* codes, const uint8_t* exponents) const {
    int least = kNanExponent, most = -1;
    for (int64_t group = 0; group < groups_; ++group) {
      if (is_zero(codes + group * kGroupBytes)) continue;
      if (exponents[group] == kNanExponent) {
        fail("scale group ", group, " of ", name_of_channel(channel),
             " has the exponent 255, which is NaN, but weights must be finite");
      }
      least = std::min<int>(least, exponents[group]);
      most = std::max<int>(most, exponents[group]);
    }
    if (most < 0) return -kScaleShift;
    if (most - least >= kMxfp4Tables && !it_.round_small_groups) {
      fail(name_of_channel(channel), " has exponents from ", least, " to ", most, ", but only ",
           kMxfp4Tables,
           " in a row can be decoded exactly; pass round_small_groups=True to round "
           "the scale groups below ",
           most - kMxfp4Tables + 1);
    }
    return std::max(most - kMxfp4Tables + 1, kLeastFirstExponent);
  }

  // Writes the channel's scale and table offsets, and rounds the codes that no table holds.
  void choose_tables(int64_t channel, uint8_t* codes) const {
    const uint8_t* const exponents =
        static_cast<const uint8_t*>(it_.exponents.data) + channel * groups_;
    const int first = first_exponent(channel, codes, exponents);
    static_cast<float*>(it_.scale.data)[channel] = std::ldexp(1.0f, first + kScaleShift);
    const int64_t padded_groups = round_up(groups_, 2);
    uint8_t* const offsets =
        static_cast<uint8_t*>(it_.table_offsets.data) + channel / n_ * n_ * padded_groups;
    for (int64_t group = 0; group < padded_groups; ++group) {
      uint8_t* const own = codes + group * kGroupBytes;
      const int table = group == groups_ || is_zero(own) ? 0 : exponents[group] - first;
      for (int i = 0; table < 0 && i < kGroupBytes; ++i) {
        own[i] = shrunk(own[i] & 15, -table) | shrunk(own[i] >> 4, -table) << 4;
      }
      offsets[mxfp4_table_place(group * kMxfp4Groupsize, channel % n_, n_)] =
          std::max(table, 0) * kMxfp4TableBytes;
    }
  }

  const Operands& it_;
  int64_t n_, k_, groups_;
};

void run(const Operands& it, const CallOptions&) {
  check_dtype("codes", it.codes, {DType::kUInt8});
  check_dtype("exponents", it.exponents, {DType::kUInt8});
  check_dtype("weight", it.weight, {DType::kInt8});
  check_dtype("table_offsets", it.table_offsets, {DType::kUInt8});
  check_dtype("scale", it.scale, {DType::kFloat32});
  check_shape("weight", it.weight.shape, weight_shape(it), "[..., N/2, K]");
  check_shape("table_offsets", it.table_offsets.shape, offsets_shape(it),
              "[..., ceil(K/64), N, 2]");
  check_shape("scale", it.scale.shape, scale_shape(it), "[..., N]");
  const Placement placement = Placement::on_host("codes", it.codes);
  placement.check_dense("exponents", it.exponents);
  placement.check_dense("weight", it.weight);
  placement.check_dense("table_offsets", it.table_offsets);
  placement.check_dense("scale", it.scale);

  const Packer packer(it);
  cpu::parallel_for(it.scale.shape.elements() / kAtomSize, 4.0 * it.codes.shape.elements(),
                    [&](int64_t strip) { packer.pack_strip(strip * kAtomSize); });
}

const Schema::Registration schema =
    Describe<Operands>("pack_mxfp4", run)
        .input("codes", &Operands::codes)
        .input("exponents", &Operands::exponents)
        .output("weight", &Operands::weight, weight_shape, DType::kInt8)
        .output("table_offsets", &Operands::table_offsets, offsets_shape, DType::kUInt8)
        .output("scale", &Operands::scale, scale_shape, DType::kFloat32)
        .attribute("round_small_groups", &Operands::round_small_groups)
        .on_host();

}  // namespace
}  // namespace paddle_tune::mxfp4
