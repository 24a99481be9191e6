// Packed int4 weights in groups of 128, to the form of gemm/formats/rounded_int4.h.
#include <array>
#include <cfloat>
#include <cmath>
#include <cstring>

#include "core/cpu/floats.h"
#include "core/cpu/threads.h"
#include "core/schema.h"
#include "gemm/formats/int4.h"
#include "ops/fp8int4/weights.h"
#include "ops/rounded_int4/shapes.h"

namespace paddle_tune::rounded_int4 {
namespace {

using namespace gemm::mixed_input;

constexpr double kLargestE4M3 = 448;

struct Operands {
  Tensor weight;         // int8 [N/2,K], as in int4.h
  Tensor scale;          // [ceil(K/128),N]
  Tensor codes;          // int8 [N/2,K]
  Tensor tables;         // uint8 [ceil(K/128),N,8]
  Tensor channel_scale;  // float32 [N]
};

// Checks the inputs' shapes.
Shape shape_of_tables(const Operands& it) {
  check_rank("weight", it.weight.shape, 2, "[N/2, K], since experts have no rounded form");
  const Shape k_by_n = fp8int4::unpacked_shape(it.weight.shape);
  const Shape tables = tables_shape(k_by_n[1], k_by_n[0]);
  if (!it.scale.shape.matches(tables.without_last())) {
    fail("scale has shape ", it.scale.shape,
         ", but must be [ceil(K/128), N] = ", tables.without_last(),
         "; only weights with groupsize=128 can be rounded");
  }
  return tables;
}

Shape shape_of_codes(const Operands& it) {
  shape_of_tables(it);
  return it.weight.shape;
}

Shape shape_of_channel_scale(const Operands& it) { return {shape_of_tables(it)[1]}; }

// For each nibble of int4.h, the code with the same value.
constexpr auto kCodes = [] {
  std::array<uint8_t, 16> codes = {};
  for (int nibble = 0; nibble < 16; ++nibble) {
    while (kRoundedValues[codes[nibble]] != decode_nibble(nibble)) ++codes[nibble];
  }
  return codes;
}();

// Saturates, which only a table's entries that no weight uses can need.
uint8_t nearest_e4m3(double magnitude) {
  magnitude = std::min(magnitude, kLargestE4M3);
  float narrowed = magnitude;
  // An odd last bit stands for those that were lost, so that a near tie does not become a tie.
  if (narrowed != magnitude && cpu::bit_cast<uint32_t>(narrowed) % 2 == 0) {
    narrowed = std::nextafter(narrowed, narrowed < magnitude ? INFINITY : 0.0f);
  }
  return cpu::to_e4m3(narrowed);
}

class Rounder {
 public:
  explicit Rounder(const Operands& operands)
      : it_(operands), n_(operands.scale.shape[1]), k_(operands.weight.shape[1]) {}

  // An even channel and the next, which share their bytes.
  void round_pair(int64_t channel) const {
    double largest[2] = {};
    for (int64_t k = 0; k < k_; k += kRoundedGroupsize) {
      const std::array<int, 2> most = recode_group(k, channel);
      for (int odd = 0; odd < 2; ++odd) {
        largest[odd] = std::max(largest[odd], most[odd] * std::abs(scale_at(k, channel + odd)));
      }
    }
    for (int odd = 0; odd < 2; ++odd) write_tables(channel + odd, largest[odd]);
  }

 private:
  double scale_at(int64_t k, int64_t channel) const {
    const int64_t group = k / kRoundedGroupsize;
    float scale;
    cpu::load_floats(it_.scale.data, it_.scale.dtype, group * n_ + channel, 1, &scale);
    if (!std::isfinite(scale)) {
      fail("scale[", group, ", ", channel, "] is ", std::isnan(scale) ? "NaN" : "infinite",
           ", but the scales to round must be finite");
    }
    return scale;
  }

  // Writes a pair's codes in one group, and gives each channel's largest magnitude there.
  std::array<int, 2> recode_group(int64_t first_k, int64_t channel) const {
    int even_most = 0, odd_most = 0;  // Nibbles order as their magnitudes do.
    for (int64_t k = first_k; k < std::min(first_k + kRoundedGroupsize, k_); k += 4) {
      const int64_t place = byte_offset(k, channel, k_);
      const uint8_t* const pairs = static_cast<const uint8_t*>(it_.weight.data) + place;
      uint32_t word = 0;
      for (int j = 0; j < 4; ++j) {
        const int even = pairs[j] & 15, odd = pairs[j] >> 4;
        word |= (kCodes[even] | uint32_t{kCodes[odd]} << 16) << 4 * j;
        even_most = std::max(even_most, even);
        odd_most = std::max(odd_most, odd);
      }
      std::memcpy(static_cast<char*>(it_.codes.data) + place, &word, sizeof word);
    }
    return {std::abs(decode_nibble(even_most)), std::abs(decode_nibble(odd_most))};
  }

  // The largest weight becomes 448, which leaves the most room above e4m3's subnormals.
  void write_tables(int64_t channel, double largest) const {
    const float channel_scale = std::max<double>(largest / kLargestE4M3, FLT_MIN);
    static_cast<float*>(it_.channel_scale.data)[channel] = channel_scale;
    uint8_t* table = static_cast<uint8_t*>(it_.tables.data) + channel * kRoundedTableBytes;
    for (int64_t k = 0; k < k_; k += kRoundedGroupsize, table += n_ * kRoundedTableBytes) {
      const double scale = scale_at(k, channel);
      const uint8_t sign = std::signbit(scale) ? 0 : 0x80;  // A table is of the negative values.
      for (int i = 0; i < kRoundedTableBytes; ++i) {
        const uint8_t magnitude = nearest_e4m3((i + 1) * std::abs(scale) / channel_scale);
        table[i] = rounded_table_byte(i, sign | magnitude);
      }
    }
  }

  const Operands& it_;
  int64_t n_, k_;
};

void run(const Operands& it, const CallOptions&) {
  check_dtype("weight", it.weight, {DType::kInt8});
  check_floating("scale", it.scale);
  check_dtype("codes", it.codes, {DType::kInt8});
  check_dtype("tables", it.tables, {DType::kUInt8});
  check_dtype("channel_scale", it.channel_scale, {DType::kFloat32});
  check_shape("codes", it.codes.shape, shape_of_codes(it), "[N/2, K]");
  check_shape("tables", it.tables.shape, shape_of_tables(it), kTablesForm);
  check_shape("channel_scale", it.channel_scale.shape, shape_of_channel_scale(it), "[N]");
  const Placement placement = Placement::on_host("weight", it.weight);
  placement.check_dense("scale", it.scale);
  placement.check_dense("codes", it.codes);
  placement.check_dense("tables", it.tables);
  placement.check_dense("channel_scale", it.channel_scale);

  const Rounder rounder(it);
  cpu::parallel_for(it.scale.shape[1] / kAtomSize, 8.0 * it.weight.shape.elements(),
                    [&](int64_t strip) {
                      for (int i = 0; i < kAtomSize; i += 2)
                        rounder.round_pair(strip * kAtomSize + i);
                    });
}

const Schema::Registration schema =
    Describe<Operands>("round_int4", run)
        .input("weight", &Operands::weight)
        .input("scale", &Operands::scale)
        .output("codes", &Operands::codes, shape_of_codes, DType::kInt8)
        .output("tables", &Operands::tables, shape_of_tables, DType::kUInt8)
        .output("channel_scale", &Operands::channel_scale, shape_of_channel_scale, DType::kFloat32)
        .on_host();

}  // namespace
}  // namespace paddle_tune::rounded_int4
