// A cell is what one entry of the op-config file stands for: an op's variant and a bucket of
// shapes.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>

namespace paddle_tune {

inline constexpr std::array<int64_t, 37> kLadder = {
    1,    2,    3,    4,    8,    12,    16,    32,    48,    64,    96,   128,  160,
    192,  224,  256,  320,  384,  448,   512,   640,   768,   896,   1024, 2048, 3072,
    4096, 5120, 6144, 7168, 8192, 12288, 16384, 20480, 24576, 28672, 32768};

// M rounds up to the next rung, and past the last takes the last.
inline int64_t bucket(int64_t m) {
  return *std::lower_bound(kLadder.begin(), kLadder.end() - 1, m);
}

// The last M of M's slice of its bucket. Tiles end where slices do, so one config serves a slice.
// At large M a step is small, and wider slices keep their number under 600.
inline int64_t slice(int64_t m) {
  const int64_t rung = bucket(m);
  if (m >= rung) return rung;
  const int64_t rows = m <= 256 ? 8 : m <= 4096 ? 16 : m <= 8192 ? 32 : 128;
  return std::min(rung, std::max<int64_t>((m + rows - 1) / rows * rows, 1));
}

struct Cell {
  std::string op;
  int64_t m = 0, n = 0, k = 0;

  std::string key() const {
    using std::to_string;
    return op + '-' + to_string(bucket(m)) + 'x' + to_string(n) + 'x' + to_string(k);
  }
};

}  // namespace paddle_tune
