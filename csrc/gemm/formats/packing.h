// A packing is a weight format laid out for one kind of x. Each folder here describes its own in
// packing.cc, and table.cc lists them. Checks, keys, the CPU kernel, packing and quantising all
// follow from these descriptions.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "core/tensor.h"
#include "gemm/formats/code_layout.h"
#include "gemm/formats/element.h"
#include "gemm/formats/format.h"
#include "gemm/routing.h"

namespace paddle_tune::gemm {

// One expert's packed tensors, in host memory.
struct Matrix {
  int64_t n = 0, k = 0;
  int groupsize = 0;  // 0 for one scale a channel.
  void *codes = nullptr, *scale = nullptr, *group_scales = nullptr, *zero_points = nullptr;
  DType scale_dtype = DType::kFloat32;

  int64_t groups() const { return groupsize ? ceil_div(k, groupsize) : 1; }
};

// weight = ((element - zero) * scale + offset) * the channel's scale, where an integer element is
// its signed value.
struct Group {
  float scale = 1, zero = 0, offset = 0;
};

// One output channel before it is packed, with a byte for each code.
struct Channel {
  int64_t index;
  uint8_t* codes;
  Group* groups;  // Their scales are finite.
  float scale = 1;
  bool round_small_groups = false;  // Else mxfp4_fp8 refuses a group that no table holds.
};

struct Part {
  Shape shape = {0};
  DType dtype = DType::kOther;  // Of a part that the weight does not have.

  explicit operator bool() const { return dtype != DType::kOther; }
};

struct Parts {
  Part codes, scale, group_scales, zero_points;
};

struct Packing {
  enum class ZeroPoints { kNone, kIntegers, kOffsets };

  Packing(const std::string& name, const char* weight_format, int version, Element element,
          std::optional<Format> format)
      : name(name),
        weight_format(weight_format),
        version(version),
        element(element),
        format(format),
        key_stems{name, "", name + "_grouped_masked", name + "_grouped"} {}

  std::string name, weight_format;
  int version;
  Element element;
  std::optional<Format> format;  // Of the mixed-input kernels; none for the block-scaled ones.
  std::array<std::string, 4> key_stems;  // By RowLayout; empty where it has no kernel.

  bool takes_fp8 = false;       // Else x is bfloat16 or float16.
  std::vector<int> groupsizes;  // The usual one first; 0 is one scale a channel.
  ZeroPoints zero_points = ZeroPoints::kNone;
  int k_multiple = 16;
  int scale_mantissa_bits = 7;   // What the quantiser keeps of a group's scale.
  int scale_channels = 1;        // Neighbours that share their scales.
  bool any_scale_dtype = false;  // Else `scale` is float32.
  bool is_lossy = false;         // Packing rounds the weights, so they cannot be unpacked.
  bool has_flat_form = false;    // Its codes may also be shaped [N/2,K], as users have stored them.
  bool has_fast_accum = false;   // Dense calls without groups may ask for it.
  bool is_portable = true;       // Cards other than Hopper have a kernel.

  // The codes are int8 [N/16, K/16, atom_rows, the rest of an atom's bytes]. No two packings share
  // that shape, so none can be taken for another. Without a layout, they are e4m3 [N,K].
  int atom_rows = 0;
  std::optional<CodeLayout> code_layout;

  // For a matrix with groups. Sets the parts that differ from a float32 `scale` of shape [N].
  void (*group_parts)(const Matrix&, Parts&) = nullptr;
  // Writes all of a channel's scales, and may change its codes to suit them.
  void (*write_groups)(Channel&, const Matrix&) = nullptr;
  Group (*read_group)(const Matrix&, int64_t channel, int64_t group) = nullptr;
  // In place of read_group, for a packing whose weights are no product: a group's codes to floats.
  void (*decode_group)(const Matrix&, int64_t channel, int64_t group, const uint8_t* codes,
                       int count, float* values) = nullptr;

  int bits() const { return element == Element::kInt4 || element == Element::kE2m1 ? 4 : 8; }
  int zero_code() const {
    return element == Element::kInt4 ? 8 : element == Element::kInt8 ? 128 : 0;
  }
  const std::string& key_stem(RowLayout layout) const {
    return key_stems[static_cast<int>(layout)];
  }
  // Whether write_groups neither reads nor changes codes, so that those can be packed on a GPU.
  bool packs_codes_apart() const { return code_layout && element != Element::kE2m1 && !is_lossy; }
  Shape atom_shape() const { return {atom_rows, 32 * bits() / atom_rows}; }

  // Of one matrix, whose sizes may be unknown.
  Parts parts(const Matrix& matrix, bool has_zero_points) const;
  // Whether `scale` has one value for each channel, and not for each group.
  bool has_channel_scale(int groupsize) const;
  // One expert's share of a stack.
  Matrix expert_of(Matrix stack, int64_t expert) const;
};

const std::vector<Packing>& packings();
const Packing& packing_named(std::string_view name);  // Throws a ValueError that lists them.

// For e2m1 codes: moves a negative scale's sign into the codes, and makes both the scale and the
// codes' magnitudes zero where either is. Refuses a scale with more bits than these.
void settle_e2m1_groups(Channel& channel, const Matrix& matrix, int mantissa_bits);

// The power of two that a packing for 16-bit x takes out of a channel's group scales.
float group_scale_unit(const Channel& channel, const Matrix& matrix);

// The group_parts, write_groups and read_group of integers that are packed for 16-bit x.
void use_float16_groups(Packing& packing);

}  // namespace paddle_tune::gemm
