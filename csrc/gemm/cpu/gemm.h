// The CPU GEMM. A task decodes a tile of rows to float, then four columns at a time, and takes
// dot products of three rows by four columns along K. The op supplies the decoding:
//
//   void load_row(int64_t row, int64_t k, int count, float* values) const;
//   void load_columns(int64_t column, int64_t k, int count, float* values) const;  [4][count]
//   void store_row(int64_t row, int64_t column, int count, float* sums) const;
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>

#include "core/cpu/simd.h"
#include "core/cpu/threads.h"
#include "core/integer.h"
#include "gemm/cpu/tiling.h"

namespace paddle_tune::cpu {

constexpr int kColumnsAtOnce = 4;

struct Tile {
  int64_t row, column;
  int rows, columns;
};

namespace detail {

constexpr int kRowsAtOnce = 3;  // With four columns, this fills AVX2's 16 registers.

struct alignas(64) Scratch {
  float rows[kLargestTileM * kLargestTileK];
  float columns[kColumnsAtOnce * kLargestTileK];
  float sums[kLargestTileM * kLargestTileN];
};

[[gnu::noinline]] inline Scratch& scratch_of_thread() {
  thread_local const std::unique_ptr<Scratch> scratch(new Scratch);
  return *scratch;
}

using Floats4 = float __attribute__((vector_size(16), may_alias));
using Floats8 = float __attribute__((vector_size(32), may_alias));

inline float sum_of(const Floats4& v) { return (v[0] + v[2]) + (v[1] + v[3]); }

inline float sum_of(const Floats8& v) {
  return sum_of(Floats4{v[0], v[1], v[2], v[3]} + Floats4{v[4], v[5], v[6], v[7]});
}

template <int kLanes, int kRows>
void add_dot_products(const float* rows, const float* columns, int depth, float* sums, int stride) {
  typedef float Floats __attribute__((vector_size(kLanes * sizeof(float)), may_alias));
  const auto at = [](const float* values) -> const Floats& {
    return *reinterpret_cast<const Floats*>(values);
  };
  Floats partial[kRows][kColumnsAtOnce] = {};
  for (int k = 0; k < depth; k += kLanes) {
#pragma GCC unroll 4
    for (int c = 0; c < kColumnsAtOnce; ++c) {
#pragma GCC unroll 4
      for (int r = 0; r < kRows; ++r) {
        partial[r][c] += at(rows + r * depth + k) * at(columns + c * depth + k);
      }
    }
  }
#pragma GCC unroll 4
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int c = 0; c < kColumnsAtOnce; ++c) sums[r * stride + c] += sum_of(partial[r][c]);
  }
}

template <int kLanes, class Operands>
void multiply_tile(const Operands& operands, const Tile& tile, int64_t total_k, int tile_k) {
  Scratch& scratch = scratch_of_thread();
  std::fill_n(scratch.sums, tile.rows * tile.columns, 0.0f);
  for (int64_t k = 0; k < total_k; k += tile_k) {
    const int depth = std::min<int64_t>(tile_k, total_k - k);
    for (int r = 0; r < tile.rows; ++r) {
      operands.load_row(tile.row + r, k, depth, scratch.rows + r * depth);
    }
    for (int c = 0; c < tile.columns; c += kColumnsAtOnce) {
      operands.load_columns(tile.column + c, k, depth, scratch.columns);
      int r = 0;
      for (; r + kRowsAtOnce <= tile.rows; r += kRowsAtOnce) {
        add_dot_products<kLanes, kRowsAtOnce>(scratch.rows + r * depth, scratch.columns, depth,
                                              scratch.sums + r * tile.columns + c, tile.columns);
      }
      for (; r < tile.rows; ++r) {
        add_dot_products<kLanes, 1>(scratch.rows + r * depth, scratch.columns, depth,
                                    scratch.sums + r * tile.columns + c, tile.columns);
      }
    }
  }
  for (int r = 0; r < tile.rows; ++r) {
    operands.store_row(tile.row + r, tile.column, tile.columns, scratch.sums + r * tile.columns);
  }
}

}  // namespace detail

// The tiles of an M by N output.
class TileGrid {
 public:
  TileGrid(const Tiling& tiling, int64_t m, int64_t n)
      : tiling_(tiling), m_(m), n_(n), across_(ceil_div(n, tiling.n)) {}

  int64_t size() const { return ceil_div(m_, tiling_.m) * across_; }

  Tile operator[](int64_t index) const {
    const int64_t row = index / across_ * tiling_.m, column = index % across_ * tiling_.n;
    return {row, column, static_cast<int>(std::min<int64_t>(tiling_.m, m_ - row)),
            static_cast<int>(std::min<int64_t>(tiling_.n, n_ - column))};
  }

 private:
  Tiling tiling_;
  int64_t m_, n_, across_;
};

// Calls use(an expert's rows, a tile of those) for all the experts' tiles, in parallel.
template <class Use>
void for_each_tile(const std::vector<gemm::ExpertRows>& experts, int64_t n, int64_t k,
                   const Tiling& tiling, Use use) {
  std::vector<int64_t> firsts = {0};
  double work = 0;
  for (const gemm::ExpertRows& rows : experts) {
    firsts.push_back(firsts.back() + TileGrid(tiling, rows.count, n).size());
    work += 1.0 * rows.count * n * k;
  }
  parallel_for(firsts.back(), work, [&](int64_t index) {
    const size_t at = std::upper_bound(firsts.begin(), firsts.end(), index) - firsts.begin() - 1;
    use(experts[at], TileGrid(tiling, experts[at].count, n)[index - firsts[at]]);
  });
}

template <class Operands>
void multiply_tile(const Operands& operands, const Tile& tile, int64_t k, const Tiling& tiling) {
  if (tiling.avx2) {
    run_avx2([&] { detail::multiply_tile<8>(operands, tile, k, tiling.k); });
  } else {
    run_baseline([&] { detail::multiply_tile<4>(operands, tile, k, tiling.k); });
  }
}

}  // namespace paddle_tune::cpu
