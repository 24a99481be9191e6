// matmul and addmm on the CPU, always in full float32. The shared GEMM takes whole vectors of K
// and whole sets of columns, so ragged edges are padded with zeros as they are loaded.
#include <type_traits>

#include "core/cpu/floats.h"
#include "core/cpu/threads.h"
#include "gemm/cpu/gemm.h"
#include "ops/matmul/problem.h"

namespace paddle_tune::matmul {
namespace {

using cpu::kColumnsAtOnce;

constexpr int kWidestVector = 8;

struct CpuOperands {
  const Args& args;

  int real_depth(int64_t k, int count) const {
    return std::min<int64_t>(count, args.problem.k - k);
  }

  // From a matrix whose rows run along K.
  void load_along_k(const void* matrix, int64_t row, int64_t k, int count, float* values) const {
    const int depth = real_depth(k, count);
    cpu::load_floats(matrix, args.problem.dtype, row * args.problem.k + k, depth, values);
    std::fill(values + depth, values + count, 0.0f);
  }

  // From b as [K,N]. Gathering first lets the conversion run over whole vectors.
  template <class Element>
  void load_across_k(int64_t column, int columns, int64_t k, int count, float* values) const {
    const int64_t n = args.problem.n;
    const DType dtype = std::is_same_v<Element, float> ? DType::kFloat32 : args.problem.dtype;
    const int depth = real_depth(k, count);
    Element gathered[kColumnsAtOnce][cpu::kLargestTileK];
    const Element* const first = static_cast<const Element*>(args.b) + k * n + column;
    for (int i = 0; i < depth; ++i) {
      for (int c = 0; c < columns; ++c) gathered[c][i] = first[i * n + c];
    }
    for (int c = 0; c < columns; ++c, values += count) {
      cpu::load_floats(gathered[c], dtype, 0, depth, values);
      std::fill(values + depth, values + count, 0.0f);
    }
  }

  void load_row(int64_t row, int64_t k, int count, float* values) const {
    load_along_k(args.a, row, k, count, values);
  }

  void load_columns(int64_t column, int64_t k, int count, float* values) const {
    const int columns = std::min<int64_t>(kColumnsAtOnce, args.problem.n - column);
    if (args.problem.transposed) {
      for (int c = 0; c < columns; ++c) {
        load_along_k(args.b, column + c, k, count, values + c * count);
      }
    } else if (args.problem.dtype == DType::kFloat32) {
      load_across_k<float>(column, columns, k, count, values);
    } else {
      load_across_k<uint16_t>(column, columns, k, count, values);
    }
    std::fill(values + columns * count, values + kColumnsAtOnce * count, 0.0f);
  }

  void store_row(int64_t row, int64_t column, int count, float* sums) const {
    const Problem& problem = args.problem;
    const int columns = std::min<int64_t>(count, problem.n - column);
    const int64_t first = row * problem.n + column;
    if (args.bias) {
      float bias[cpu::kLargestTileN];
      cpu::load_floats(args.bias, problem.dtype, problem.bias == Bias::kFull ? first : column,
                       columns, bias);
      for (int i = 0; i < columns; ++i) sums[i] += bias[i];
    }
    cpu::store_floats(sums, columns, args.out, problem.dtype, first);
  }
};

class CpuFamily final : public cpu::TiledFamily<Problem, Args> {
  cpu::GemmSize size(const Problem& problem) const override {
    return {problem.m, problem.n, problem.k, 1, 1.0 * size_of(problem.dtype)};
  }

  void launch(const Config& config, const Args& args, const DeviceInfo&, Stream) const override {
    const Problem& problem = args.problem;
    const cpu::Tiling tiling(config);
    const cpu::TileGrid tiles(tiling, problem.m, round_up(problem.n, kColumnsAtOnce));
    const int64_t padded_k = round_up(problem.k, kWidestVector);
    cpu::parallel_for(tiles.size(), 1.0 * problem.m * problem.n * problem.k, [&](int64_t index) {
      cpu::multiply_tile(CpuOperands{args}, tiles[index], padded_k, tiling);
    });
  }
};

}  // namespace

const Family& cpu_family() {
  static const CpuFamily family;
  return family;
}

}  // namespace paddle_tune::matmul
