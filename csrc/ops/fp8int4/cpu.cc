// The fp8 x int4 GEMM on the CPU.
#include <cstring>

#include "core/cpu/floats.h"
#include "core/cpu/threads.h"
#include "gemm/cpu/gemm.h"
#include "gemm/formats/int4.h"
#include "gemm/mixed_input.h"

namespace paddle_tune::fp8int4 {
namespace {

using cpu::kColumnsAtOnce;

// decode_nibble without its division, which would keep the loop from vectorising well.
inline float weight_of(int code) { return static_cast<float>((code >> 1) ^ -(code & 1)); }

struct CpuOperands {
  const Args& args;

  void load_row(int64_t row, int64_t k, int count, float* values) const {
    cpu::load_e4m3(args.x, row * args.problem.k + k, count, 1, values);
  }

  void load_columns(int64_t column, int64_t k, int count, float* __restrict values) const {
    const Problem& problem = args.problem;
    uint8_t pairs[kColumnsAtOnce / 2][cpu::kLargestTileK];
    const uint8_t* atom =
        static_cast<const uint8_t*>(args.weight) + byte_offset(k, column, problem.k);
    for (int i = 0; i < count; i += kAtomSize, atom += kAtomBytes) {
      std::memcpy(pairs[0] + i, atom, kAtomSize);
      std::memcpy(pairs[1] + i, atom + kAtomSize, kAtomSize);
    }
    const int step = problem.groupsize ? problem.groupsize : count;
    int64_t first_scale = (problem.groupsize ? k / problem.groupsize * problem.n : 0) + column;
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

  void store_row(int64_t row, int64_t column, int count, float* sums) const {
    const float factor = args.out_scale * (args.x_scale ? args.x_scale[row] : 1.0f);
    for (int i = 0; i < count; ++i) sums[i] *= factor;
    if (args.bias) {
      float bias[cpu::kLargestTileN];
      cpu::load_floats(args.bias, args.bias_dtype, column, count, bias);
      for (int i = 0; i < count; ++i) sums[i] += bias[i];
    }
    cpu::store_floats(sums, count, args.out, args.out_dtype, row * args.problem.n + column);
  }
};

class CpuFamily final : public cpu::TiledFamily<Problem, Args> {
  cpu::GemmSize size(const Problem& problem) const override {
    return {problem.m, problem.n, problem.k, 1, 0.5};
  }

  void launch(const Config& config, const Args& args, const DeviceInfo&, Stream) const override {
    const Problem& problem = args.problem;
    const cpu::Tiling tiling(config);
    const cpu::TileGrid tiles(tiling, problem.m, problem.n);
    cpu::parallel_for(tiles.size(), 1.0 * problem.m * problem.n * problem.k, [&](int64_t index) {
      cpu::multiply_tile(CpuOperands{args}, tiles[index], problem.k, tiling);
    });
  }
};

}  // namespace

const Family& cpu_family() {
  static const CpuFamily family;
  return family;
}

}  // namespace paddle_tune::fp8int4
