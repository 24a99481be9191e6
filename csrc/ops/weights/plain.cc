#include "ops/weights/plain.h"

#include "core/cpu/floats.h"
#include "core/cpu/simd.h"
#include "core/cpu/threads.h"

namespace paddle_tune::weights {
namespace {

constexpr int kStripChannels = 32;  // A cache line of each row of a 16-bit [K,N].

constexpr int kTile = 16;

// Reads each cache line once, which a stride of a power of two would evict between two rows.
template <class Value>
void copy_transposed(const char* from, int64_t column_stride, int rows, int64_t count, char* to) {
  constexpr int64_t kBytes = sizeof(Value);
  for (int64_t first = 0; first < count; first += kTile) {
    for (int row = 0; row < rows; row += kTile) {
      Value read[kTile][kTile], turned[kTile][kTile];
      for (int i = 0; i < kTile; ++i) {
        std::memcpy(read[i], from + (row + (first + i) * column_stride) * kBytes, sizeof read[i]);
      }
#pragma GCC unroll 1
      for (int i = 0; i < kTile; ++i) {
        for (int j = 0; j < kTile; ++j) turned[j][i] = read[i][j];
      }
      for (int j = 0; j < kTile; ++j) {
        std::memcpy(to + ((row + j) * count + first) * kBytes, turned[j], sizeof turned[j]);
      }
    }
  }
}

template <class Value>
void copy_strided(const char* from, int64_t row_stride, int64_t column_stride, int rows,
                  int64_t count, char* to) {
  if (row_stride == 1 && rows % kTile == 0 && count % kTile == 0) {
    return cpu::run_vectorised(
        [=] { copy_transposed<Value>(from, column_stride, rows, count, to); });
  }
  constexpr int64_t kBytes = sizeof(Value), kRun = 64;
  for (int64_t first = 0; first < count; first += column_stride == 1 ? count : kRun) {
    for (int row = 0; row < rows; ++row) {
      const char* const source = from + row * row_stride * kBytes;
      if (column_stride == 1) std::memcpy(to + row * count * kBytes, source, count * kBytes);
      for (int64_t i = first; column_stride != 1 && i < std::min(first + kRun, count); ++i) {
        std::memcpy(to + (row * count + i) * kBytes, source + i * column_stride * kBytes, kBytes);
      }
    }
  }
}

// Of one of the tensor's elements.
int weights_in(const Tensor& elements, const Packing& packing) {
  const bool is_bits = elements.dtype == DType::kUInt8 || elements.dtype == DType::kInt32;
  return is_bits ? 8 * size_of(elements.dtype) / packing.bits() : 1;
}

void load_codes(const Tensor& elements, const Packed& packed, Strip& strip) {
  const int64_t k = packed.matrix.k, count = strip.channels.size();
  const auto copy_to = [&](uint8_t* to) {
    Strided(elements).copy(strip.expert, strip.channels[0].index, count, 0, elements.shape.back(),
                           to);
  };
  uint8_t* __restrict const codes = strip.channels[0].codes;
  if (elements.dtype == DType::kInt8 || packed.packing.bits() == 8) {
    copy_to(codes);
    if (elements.dtype == DType::kInt8) signed_to_codes(packed.packing, packed.matrix, strip, "q");
    return;
  }
  const std::unique_ptr<uint8_t[]> pairs(new uint8_t[count * k / 2]);
  copy_to(pairs.get());
  cpu::run_vectorised([codes, size = count * k / 2, from = pairs.get()] {
    for (int64_t i = 0; i < size; ++i) {
      const uint16_t two = (from[i] & 15) | (from[i] >> 4) << 8;
      std::memcpy(codes + 2 * i, &two, sizeof two);
    }
  });
}

void check_finite(const char* name, const std::vector<float>& values, int64_t first,
                  int64_t groups) {
  for (size_t i = 0; i < values.size(); ++i) {
    if (std::isfinite(values[i])) continue;
    fail("the ", name, " of group ", i % groups, " of channel ", first + i / groups, " is ",
         std::isnan(values[i]) ? "NaN" : "infinite", ", but weights must be finite");
  }
}

}  // namespace

Strip::Strip(const Matrix& matrix, int64_t expert, int64_t first, int count)
    : expert(expert), codes_(new uint8_t[count * matrix.k]), groups_(count * matrix.groups()) {
  for (int i = 0; i < count; ++i) {
    channels.push_back({first + i, &codes_[i * matrix.k], &groups_[i * matrix.groups()]});
  }
}

Strided::Strided(const Tensor& tensor, bool is_transposed)
    : tensor_(tensor),
      row_stride_(tensor.stride(tensor.shape.rank() - 2 + is_transposed)),
      column_stride_(tensor.stride(tensor.shape.rank() - 1 - is_transposed)) {}

void Strided::copy(int64_t matrix, int64_t row, int rows, int64_t column, int64_t count,
                   void* to) const {
  int64_t first = row * row_stride_ + column * column_stride_;
  for (int axis = tensor_.shape.rank() - 3; axis >= 0; matrix /= tensor_.shape[axis--]) {
    first += matrix % tensor_.shape[axis] * tensor_.stride(axis);
  }
  const int bytes = size_of(tensor_.dtype);
  const auto copy = bytes == 1   ? copy_strided<uint8_t>
                    : bytes == 2 ? copy_strided<uint16_t>
                                 : copy_strided<uint32_t>;
  copy(static_cast<const char*>(tensor_.data) + first * bytes, row_stride_, column_stride_, rows,
       count, static_cast<char*>(to));
}

void Strided::copy_floats(int64_t matrix, int64_t row, int rows, int64_t column, int64_t count,
                          float* to) const {
  if (tensor_.dtype == DType::kFloat32) return copy(matrix, row, rows, column, count, to);
  const int64_t size = rows * count;
  const std::unique_ptr<uint16_t[]> narrow(new uint16_t[size]);
  copy(matrix, row, rows, column, count, narrow.get());
  const auto* const bytes = reinterpret_cast<const uint8_t*>(narrow.get());
  cpu::run_vectorised([=, dtype = tensor_.dtype] {
    if (size_of(dtype) == 2) return cpu::load_floats(bytes, dtype, 0, size, to);
    for (int64_t i = 0; i < size; ++i) {
      to[i] = dtype == DType::kUInt8 ? cpu::from_e8m0(bytes[i]) : cpu::from_e4m3(bytes[i]);
    }
  });
}

Parts Packed::parts(bool has_zero_points) const {
  Parts all = packing.parts(matrix, has_zero_points);
  for (Part* part : {&all.codes, &all.scale, &all.group_scales, &all.zero_points}) {
    if (*part) part->shape = joined(experts, part->shape);
  }
  return all;
}

void Packed::for_each_strip(double work_per_weight,
                            const std::function<void(Strip&, const Matrix&)>& task) const {
  const int64_t height = std::max(kStripChannels, packing.scale_channels);
  const int64_t strips = ceil_div(matrix.n, height), count = experts.elements();
  cpu::parallel_for(
      count * strips, work_per_weight * count * matrix.n * matrix.k, [&](int64_t index) {
        const int64_t first = index % strips * height;
        Strip strip(matrix, index / strips, first, std::min(height, matrix.n - first));
        try {
          task(strip, packing.expert_of(matrix, strip.expert));
        } catch (const ValueError& error) {
          if (experts.rank() == 0) throw;
          fail("in expert ", strip.expert, ", ", error.what());
        }
      });
}

void Packed::pack(double work_per_weight, const std::function<void(Strip&)>& fill) const {
  for_each_strip(work_per_weight, [&](Strip& strip, const Matrix& own) {
    fill(strip);
    for (size_t i = 0; i < strip.channels.size(); i += 2)
      pack_pair(packing, &strip.channels[i], own);
  });
}

void Packed::unpack(Strip& strip) const {
  const Matrix own = packing.expert_of(matrix, strip.expert);
  for (size_t i = 0; i < strip.channels.size(); i += 2)
    unpack_pair(packing, own, &strip.channels[i]);
}

bool is_given(const std::optional<Tensor>& tensor) { return tensor && !tensor->shape.matches({0}); }

void signed_to_codes(const Packing& packing, const Matrix& matrix, Strip& strip, const char* name) {
  for (const Channel& channel : strip.channels) {
    uint8_t any = 0;
    cpu::run_vectorised([&any, codes = channel.codes, k = matrix.k, zero = packing.zero_code()] {
      uint8_t seen = 0;
      for (int64_t i = 0; i < k; ++i) seen |= codes[i] += zero;
      any = seen;
    });
    for (int64_t k = 0; any >> packing.bits(); ++k) {
      if (channel.codes[k] < 16) continue;
      fail(name, '[', k, ", ", channel.index, "] is ",
           int{static_cast<int8_t>(channel.codes[k] - 8)}, ", but must be from -8 to 7");
    }
  }
}

Packed Plain::packed_as(const Packing& packing, int groupsize) const {
  const Variant variant = Variant{&packing, groupsize, is_given(zero_points)}.checked();
  if (packing.zero_code()) {
    check_dtype("elements", elements, {DType::kUInt8, DType::kInt32, DType::kInt8});
  } else if (packing.element == Element::kE4m3) {
    check_dtype("elements", elements, {DType::kUInt8, DType::kInt32, DType::kFloat8E4M3});
  } else {
    check_dtype("elements", elements, {DType::kUInt8, DType::kInt32});
  }
  if (elements.shape.rank() < 2)
    fail("elements has shape ", elements.shape, ", but must be [..., N, K]");
  const Shape channels = elements.shape.without_last();
  check_limit('K', elements.shape.back(), "elements");
  Matrix matrix{channels.back(), elements.shape.back() * weights_in(elements, packing),
                variant.groupsize};
  variant.check_sizes(matrix.n, matrix.k, "elements");
  check_shape("scales", scales.shape, channels.with_last(matrix.groups()), "[..., N, groups]");
  if (is_given(zero_points))
    check_shape("zero_points", zero_points->shape, scales.shape, "that of scales");
  if (is_given(channel_scale))
    check_shape("channel_scale", channel_scale->shape, channels, "[..., N]");
  // A product of the given values needs float32.
  const bool keeps_scales = !is_given(channel_scale) && size_of(scales.dtype) == 2 &&
                            (!is_given(zero_points) || zero_points->dtype == scales.dtype);
  if (packing.any_scale_dtype && keeps_scales) matrix.scale_dtype = scales.dtype;
  return {packing, matrix, channels.without_last()};
}

void Plain::check(const Packed& packed) const {
  check_dtype(
      "scales", scales,
      {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat8E4M3, DType::kUInt8});
  check_on_host("elements", elements);
  check_on_host("scales", scales);
  if (is_given(channel_scale)) {
    check_floating("channel_scale", *channel_scale);
    check_on_host("channel_scale", *channel_scale);
  }
  if (!is_given(zero_points)) return;
  check_on_host("zero_points", *zero_points);
  if (zero_points->dtype == DType::kUInt8) return;
  if (packed.packing.zero_points == Packing::ZeroPoints::kIntegers) {
    fail<TypeError>("zero_points is ", zero_points->dtype_name(), ", but must be uint8, since ",
                    packed.packing.name, " weights have only integer zero points");
  }
  check_dtype("zero_points", *zero_points,
              {DType::kUInt8, DType::kFloat16, DType::kBFloat16, DType::kFloat32});
}

void Plain::pack(const Packed& packed, bool round_small_groups) const {
  packed.pack(4, [&](Strip& strip) {
    load(packed, strip);
    for (Channel& channel : strip.channels) channel.round_small_groups = round_small_groups;
  });
}

void Plain::load(const Packed& packed, Strip& strip) const {
  if (packed.matrix.codes) load_codes(elements, packed, strip);
  const int64_t groups = packed.matrix.groups(), first = strip.channels[0].index;
  const int count = strip.channels.size();
  Group* const plain = strip.channels[0].groups;
  std::vector<float> values(count * groups);
  Strided(scales).copy_floats(strip.expert, first, count, 0, groups, values.data());
  // Some exporters give a group of zeros the e8m0 code of NaN.
  for (size_t i = 0; packed.packing.element == Element::kE2m1 && i < values.size(); ++i) {
    const uint8_t* const codes = strip.channels[0].codes + i * packed.matrix.groupsize;
    const auto is_zero = [](uint8_t code) { return code % 8 == 0; };
    if (std::isnan(values[i]) && std::all_of(codes, codes + packed.matrix.groupsize, is_zero))
      values[i] = 0;
  }
  check_finite("scale", values, first, groups);
  for (size_t i = 0; i < values.size(); ++i) plain[i].scale = values[i];

  if (is_given(zero_points) && zero_points->dtype == DType::kUInt8) {
    std::vector<uint8_t> zeros(values.size());
    Strided(*zero_points).copy(strip.expert, first, count, 0, groups, zeros.data());
    for (size_t i = 0; i < zeros.size(); ++i) {
      // GPTQ stores one less than the zero point, which may therefore reach 16.
      if (zeros[i] > 16)
        fail("a zero point of channel ", first + i / groups, " is ", int{zeros[i]},
             ", but must be from 0 to 16");
      plain[i].zero = zeros[i] - packed.packing.zero_code();
    }
  } else if (is_given(zero_points)) {
    Strided(*zero_points).copy_floats(strip.expert, first, count, 0, groups, values.data());
    check_finite("zero point", values, first, groups);
    for (size_t i = 0; i < values.size(); ++i) plain[i].offset = values[i];
  }

  if (!is_given(channel_scale)) return;
  Tensor column = *channel_scale;
  column.shape.push_back(1);
  if (column.strides.rank()) column.strides.push_back(1);
  values.resize(count);
  Strided(column).copy_floats(strip.expert, first, count, 0, 1, values.data());
  check_finite("channel_scale", values, first, 1);
  for (int i = 0; i < count; ++i) strip.channels[i].scale = values[i];
}

void Plain::store(const Packed& packed, const Strip& strip) const {
  const int64_t groups = packed.matrix.groups(), bytes = elements.shape.back();
  for (const Channel& channel : strip.channels) {
    const int64_t row = strip.expert * packed.matrix.n + channel.index;
    uint8_t* __restrict const out = static_cast<uint8_t*>(elements.data) + row * bytes;
    const uint8_t* __restrict const codes = channel.codes;
    if (packed.packing.bits() == 8) {
      std::copy_n(codes, bytes, out);
    } else {
      for (int64_t i = 0; i < bytes; ++i) out[i] = codes[2 * i] | codes[2 * i + 1] << 4;
    }
    for (int64_t group = 0, at = row * groups; group < groups; ++group, ++at) {
      const Group& plain = channel.groups[group];
      cpu::store_floats(&plain.scale, 1, scales.data, scales.dtype, at);
      if (!is_given(zero_points)) continue;
      if (zero_points->dtype == DType::kUInt8) {
        static_cast<uint8_t*>(zero_points->data)[at] = plain.zero + packed.packing.zero_code();
      } else {
        cpu::store_floats(&plain.offset, 1, zero_points->data, zero_points->dtype, at);
      }
    }
    if (is_given(channel_scale)) static_cast<float*>(channel_scale->data)[row] = channel.scale;
  }
}

}  // namespace paddle_tune::weights
