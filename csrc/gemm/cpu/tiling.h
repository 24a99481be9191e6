// The configs of the CPU GEMM, which every op shares.
#pragma once

#include <cmath>
#include <string>
#include <vector>

#include "core/backend.h"
#include "gemm/routing.h"

namespace paddle_tune::cpu {

constexpr int kSmallestTile = 16, kLargestTileM = 128, kLargestTileN = 256;
constexpr int kSmallestTileK = 128, kLargestTileK = 2048;

// A task is tile_m by tile_n outputs, and walks K in steps of tile_k. All are powers of two.
struct Tiling {
  int m, n, k;
  bool avx2;

  explicit Tiling(const Config& config);
};

// `experts` GEMMs of this size.
struct GemmSize {
  int64_t m, n, k, experts;
  double bytes_per_weight;

  static GemmSize of(const gemm::ExpectedRows& rows, int64_t n, int64_t k,
                     double bytes_per_weight) {
    return {std::llround(rows.each), n, k, std::llround(rows.experts), bytes_per_weight};
  }
};

std::vector<Config> tilings(const GemmSize& size);
std::string why_not_a_tiling(const Config& config);
Cost tiling_cost(const Tiling& tiling, const GemmSize& size, const DeviceInfo& device);

// An op adds its size and its launch.
template <class Problem, class Args>
class TiledFamily : public Backend<Problem, Args> {
 public:
  std::string_view kernel() const override { return "cpu"; }
  bool runs_on(const DeviceInfo& device) const override { return device.index == kCpu; }

  std::vector<Config> candidates(const Problem& problem, const DeviceInfo&) const override {
    return tilings(size(problem));
  }

  std::string why_unusable(const Config& config, const Problem&, const DeviceInfo&) const override {
    return why_not_a_tiling(config);
  }

  Cost cost(const Config& config, const Problem& problem, const DeviceInfo& device) const override {
    return tiling_cost(Tiling(config), size(problem), device);
  }

 private:
  virtual GemmSize size(const Problem& problem) const = 0;
};

}  // namespace paddle_tune::cpu
