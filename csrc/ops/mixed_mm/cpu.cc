// The GEMM of 16-bit activations and 8-bit weights on the CPU.
#include "core/cpu/floats.h"
#include "core/cpu/threads.h"
#include "gemm/cpu/gemm.h"
#include "ops/mixed_mm/problem.h"

namespace paddle_tune::mixed_mm {
namespace {

using cpu::kColumnsAtOnce;

template <class Weight>
struct CpuOperands {
  const Args& args;

  void load_row(int64_t row, int64_t k, int count, float* values) const {
    cpu::load_floats(args.a, args.problem.dtype, row * args.problem.k + k, count, values);
  }

  void load_columns(int64_t column, int64_t k, int count, float* __restrict values) const {
    const Problem& problem = args.problem;
    const Weight* const b = static_cast<const Weight*>(args.b);
    if (problem.transposed) {
      for (int c = 0; c < kColumnsAtOnce; ++c) {
        std::copy_n(b + (column + c) * problem.k + k, count, values + c * count);
      }
      return;
    }
    for (int i = 0; i < count; ++i) {
      const Weight* const row = b + (k + i) * problem.n + column;
      for (int c = 0; c < kColumnsAtOnce; ++c) values[c * count + i] = row[c];
    }
  }

  void store_row(int64_t row, int64_t column, int count, float* sums) const {
    if (args.scale) {
      float scale[cpu::kLargestTileN];
      cpu::load_floats(args.scale, args.scale_dtype, column, count, scale);
      for (int i = 0; i < count; ++i) sums[i] *= scale[i];
    }
    cpu::store_floats(sums, count, args.out, args.problem.dtype, row * args.problem.n + column);
  }
};

class CpuFamily final : public cpu::TiledFamily<Problem, Args> {
  cpu::GemmSize size(const Problem& problem) const override {
    return {problem.m, problem.n, problem.k, 1, 1};
  }

  void launch(const Config& config, const Args& args, const DeviceInfo&, Stream) const override {
    const Problem& problem = args.problem;
    const cpu::Tiling tiling(config);
    const cpu::TileGrid tiles(tiling, problem.m, problem.n);
    cpu::parallel_for(tiles.size(), 1.0 * problem.m * problem.n * problem.k, [&](int64_t index) {
      if (args.is_signed) {
        cpu::multiply_tile(CpuOperands<int8_t>{args}, tiles[index], problem.k, tiling);
      } else {
        cpu::multiply_tile(CpuOperands<uint8_t>{args}, tiles[index], problem.k, tiling);
      }
    });
  }
};

}  // namespace

const Family& cpu_family() {
  static const CpuFamily family;
  return family;
}

}  // namespace paddle_tune::mixed_mm
