// The mixed-input GEMM on the CPU.
#include "gemm/mixed_input.h"

#include <cstring>

#include "core/cpu/floats.h"
#include "gemm/cpu/gemm.h"
#include "gemm/formats/int4.h"
#include "gemm/formats/mxfp4.h"
#include "gemm/formats/rounded_int4.h"

namespace paddle_tune::gemm::mixed_input {
namespace {

using cpu::kColumnsAtOnce;

// decode_nibble without its division, which would keep the loop from vectorising well.
inline float weight_of(int code) { return static_cast<float>((code >> 1) ^ -(code & 1)); }

// A format decodes four channels to [4][count] floats. If it does not apply their scales,
// those are per channel, and the store applies them.
struct Int4Columns {
  static constexpr bool kAppliesScales = true;

  static void load(const Args& args, int64_t column, int64_t k, int count,
                   float* __restrict values) {
    const Problem& problem = args.problem;
    uint8_t pairs[kColumnsAtOnce / 2][cpu::kLargestTileK];
    const uint8_t* atom =
        static_cast<const uint8_t*>(args.weight) + byte_offset(k, column, problem.k);
    for (int i = 0; i < count; i += kAtomSize, atom += kAtomBytes) {
      std::memcpy(pairs[0] + i, atom, kAtomSize);
      std::memcpy(pairs[1] + i, atom + kAtomSize, kAtomSize);
    }
    const int step = problem.groupsize ? problem.groupsize : count;
    int64_t first_scale = (problem.groupsize ? k / step * problem.n : 0) + column;
    for (int start = 0; start < count; start += step, first_scale += problem.n) {
      float scale[kColumnsAtOnce], zero[kColumnsAtOnce] = {};
      cpu::load_floats(args.scale, args.scale_dtype, first_scale, kColumnsAtOnce, scale);
      if (problem.zero_points) {
        cpu::load_floats(args.zero_points, args.scale_dtype, first_scale, kColumnsAtOnce, zero);
      }
      const int end = std::min(start + step, count);
      for (int c = 0; c < kColumnsAtOnce; c += 2) {
        float* __restrict const even = values + c * count;
        float* __restrict const odd = even + count;
        for (int i = start; i < end; ++i) {
          const int pair = pairs[c / 2][i];
          even[i] = weight_of(pair & 15) * scale[c] + zero[c];
          odd[i] = weight_of(pair >> 4) * scale[c + 1] + zero[c + 1];
        }
      }
    }
  }
};

struct Mxfp4Columns {
  static constexpr bool kAppliesScales = false;

  static void load(const Args& args, int64_t column, int64_t k, int count,
                   float* __restrict values) {
    constexpr float kE2M1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0f, -0.5, -1, -1.5, -2, -3, -4, -6};
    const Problem& problem = args.problem;
    const auto* const offsets = static_cast<const uint8_t*>(args.decode_scales);
    for (int c = 0; c < kColumnsAtOnce; ++c) {
      for (int i = 0; i < count; i += 4) {
        uint32_t word;
        std::memcpy(
            &word,
            static_cast<const char*>(args.weight) + byte_offset(k + i, column + c, problem.k), 4);
        const int table =
            offsets[mxfp4_table_place(k + i, column + c, problem.n)] / kMxfp4TableBytes;
        const float power = static_cast<float>(1 << table) / (1 << kMxfp4UnitTable);
        for (int j = 0; j < 4; ++j)
          values[c * count + i + j] = kE2M1[mxfp4_code(word, j, c % 2)] * power;
      }
    }
  }
};

struct RoundedInt4Columns {
  static constexpr bool kAppliesScales = false;

  static void load(const Args& args, int64_t column, int64_t k, int count,
                   float* __restrict values) {
    const Problem& problem = args.problem;
    const auto* const codes = static_cast<const uint8_t*>(args.weight);
    const auto* const tables = static_cast<const uint8_t*>(args.decode_scales);
    for (int c = 0; c < kColumnsAtOnce; ++c) {
      for (int i = 0; i < count;) {
        const int64_t group = (k + i) / kRoundedGroupsize;
        const uint8_t* const table = tables + (group * problem.n + column + c) * kRoundedTableBytes;
        float weights[16];
        for (int code = 0; code < 16; ++code) {
          weights[code] = cpu::from_e4m3(rounded_weight(table, kRoundedValues[code]));
        }
        const int end = std::min<int64_t>((group + 1) * kRoundedGroupsize - k, count);
        for (; i < end; i += 4) {
          uint16_t four;
          std::memcpy(&four, codes + byte_offset(k + i, column + c, problem.k) + c % 2 * 2, 2);
          for (int j = 0; j < 4; ++j) values[c * count + i + j] = weights[four >> 4 * j & 15];
        }
      }
    }
  }
};

template <class Weight>
struct Int8Columns {
  static constexpr bool kAppliesScales = false;

  static void load(const Args& args, int64_t column, int64_t k, int count,
                   float* __restrict values) {
    const Problem& problem = args.problem;
    const Weight* const weights = static_cast<const Weight*>(args.weight);
    if (problem.format == Format::kInt8Transposed) {
      for (int c = 0; c < kColumnsAtOnce; ++c) {
        std::copy_n(weights + (column + c) * problem.k + k, count, values + c * count);
      }
      return;
    }
    for (int i = 0; i < count; ++i) {
      const Weight* const row = weights + (k + i) * problem.n + column;
      for (int c = 0; c < kColumnsAtOnce; ++c) values[c * count + i] = row[c];
    }
  }
};

template <class Columns>
struct CpuOperands {
  const Args& args;

  void load_row(int64_t row, int64_t k, int count, float* values) const {
    const int64_t first = row * args.problem.k + k;
    if (args.problem.x_dtype == DType::kFloat8E4M3) {
      return cpu::load_e4m3(args.x, first, count, 1, values);
    }
    cpu::load_floats(args.x, args.problem.x_dtype, first, count, values);
  }

  void load_columns(int64_t column, int64_t k, int count, float* values) const {
    Columns::load(args, column, k, count, values);
  }

  void store_row(int64_t row, int64_t column, int count, float* sums) const {
    const float factor = args.out_scale * (args.x_scale ? args.x_scale[row] : 1.0f);
    float vector[cpu::kLargestTileN];
    if (args.scale && !Columns::kAppliesScales) {
      cpu::load_floats(args.scale, args.scale_dtype, column, count, vector);
      for (int i = 0; i < count; ++i) sums[i] *= vector[i];
    }
    for (int i = 0; i < count; ++i) sums[i] *= factor;
    if (args.bias) {
      cpu::load_floats(args.bias, args.bias_dtype, column, count, vector);
      for (int i = 0; i < count; ++i) sums[i] += vector[i];
    }
    cpu::store_floats(sums, count, args.out, args.out_dtype, row * args.problem.n + column);
  }
};

void multiply_tile(const Args& args, const cpu::Tile& tile, const cpu::Tiling& tiling) {
  const auto with = [&](auto columns) {
    cpu::multiply_tile(CpuOperands<decltype(columns)>{args}, tile, args.problem.k, tiling);
  };
  switch (args.problem.format) {
    case Format::kInt4:
      return with(Int4Columns{});
    case Format::kMxfp4:
      return with(Mxfp4Columns{});
    case Format::kRoundedInt4:
      return with(RoundedInt4Columns{});
    case Format::kInt8:
    case Format::kInt8Transposed:
      return args.weights_are_unsigned ? with(Int8Columns<uint8_t>{}) : with(Int8Columns<int8_t>{});
  }
}

int64_t decode_scale_bytes_of_channel(const Problem& problem) {
  switch (problem.format) {
    case Format::kMxfp4:
      return 2 * ceil_div(problem.k, 2 * kMxfp4Groupsize);
    case Format::kRoundedInt4:
      return kRoundedTableBytes * ceil_div(problem.k, kRoundedGroupsize);
    case Format::kInt4:
    case Format::kInt8:
    case Format::kInt8Transposed:
      break;
  }
  return 0;
}

// One expert's share of a call, as a dense call of its own.
Args args_of_expert(const Args& args, const ExpertRows& rows) {
  const Problem& problem = args.problem;
  const auto skip = [](const void* data, int64_t bytes) {
    return data ? static_cast<const char*>(data) + bytes : nullptr;
  };
  const int64_t channels = rows.expert * problem.n;
  const int64_t scale_bytes = channels * size_of(args.scale_dtype) *
                              (problem.groupsize ? ceil_div(problem.k, problem.groupsize) : 1);
  Args own = args;
  own.x = skip(args.x, rows.first * problem.x_row_bytes());
  own.weight = skip(args.weight, channels * problem.k * weight_bits(problem.format) / 8);
  own.scale = skip(args.scale, scale_bytes);
  own.decode_scales = skip(args.decode_scales, channels * decode_scale_bytes_of_channel(problem));
  own.zero_points = skip(args.zero_points, scale_bytes);
  own.bias = skip(args.bias, channels * size_of(args.bias_dtype));
  if (args.x_scale) own.x_scale += rows.first;
  own.out = static_cast<char*>(args.out) + rows.first * problem.n * size_of(args.out_dtype);
  return own;
}

class CpuFamily final : public cpu::TiledFamily<Problem, Args> {
  cpu::GemmSize size(const Problem& problem) const override {
    return cpu::GemmSize::of(problem.expected_rows(), problem.n, problem.k,
                             weight_bits(problem.format) / 8.0);
  }

  void launch(const Config& config, const Args& args, const DeviceInfo&, Stream) const override {
    const Problem& problem = args.problem;
    const cpu::Tiling tiling(config);
    cpu::for_each_tile(checked_expert_rows(args.routing()), problem.n, problem.k, tiling,
                       [&](const ExpertRows& rows, const cpu::Tile& tile) {
                         multiply_tile(args_of_expert(args, rows), tile, tiling);
                       });
  }
};

}  // namespace

const Family& cpu_family() {
  static const CpuFamily family;
  return family;
}

}  // namespace paddle_tune::gemm::mixed_input
