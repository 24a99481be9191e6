// The mixed-input GEMM on the CPU.
#include "gemm/mixed_input.h"

#include <cstring>

#include "core/cpu/floats.h"
#include "core/cpu/threads.h"
#include "gemm/cpu/gemm.h"
#include "gemm/formats/int4.h"

namespace paddle_tune::gemm::mixed_input {
namespace {

using cpu::kColumnsAtOnce;

// decode_nibble without its division, which would keep the loop from vectorising well.
inline float weight_of(int code) { return static_cast<float>((code >> 1) ^ -(code & 1)); }

// A format decodes four channels to [4][count] floats, group scales and zero points included.
struct Int4Columns {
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
    int64_t first_scale = k / step * problem.n + column;
    for (int start = 0; start < count; start += step, first_scale += problem.n) {
      float scale[kColumnsAtOnce] = {1, 1, 1, 1}, zero[kColumnsAtOnce] = {};
      if (problem.groupsize) {
        cpu::load_floats(args.scale, args.scale_dtype, first_scale, kColumnsAtOnce, scale);
      }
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

template <class Weight>
struct Int8Columns {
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
    if (args.scale && !args.problem.groupsize) {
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
  if (args.problem.format == Format::kInt4) return with(Int4Columns{});
  args.weights_are_unsigned ? with(Int8Columns<uint8_t>{}) : with(Int8Columns<int8_t>{});
}

class CpuFamily final : public cpu::TiledFamily<Problem, Args> {
  cpu::GemmSize size(const Problem& problem) const override {
    return {problem.m, problem.n, problem.k, 1, weight_bits(problem.format) / 8.0};
  }

  void launch(const Config& config, const Args& args, const DeviceInfo&, Stream) const override {
    const Problem& problem = args.problem;
    const cpu::Tiling tiling(config);
    const cpu::TileGrid tiles(tiling, problem.m, problem.n);
    cpu::parallel_for(tiles.size(), 1.0 * problem.m * problem.n * problem.k,
                      [&](int64_t index) { multiply_tile(args, tiles[index], tiling); });
  }
};

}  // namespace

const Family& cpu_family() {
  static const CpuFamily family;
  return family;
}

}  // namespace paddle_tune::gemm::mixed_input
