#include "gemm/cpu/tiling.h"

#include <algorithm>

#include "core/cpu/simd.h"
#include "core/error.h"
#include "core/integer.h"

namespace paddle_tune::cpu {
namespace {

struct Field {
  std::string_view name;
  int least, most;
};

constexpr Field kFields[] = {{"tile_m", kSmallestTile, kLargestTileM},
                             {"tile_n", kSmallestTile, kLargestTileN},
                             {"tile_k", kSmallestTileK, kLargestTileK},
                             {"vector_bits", 128, 256}};

}  // namespace

Tiling::Tiling(const Config& config)
    : m(config.get("tile_m")),
      n(config.get("tile_n")),
      k(config.get("tile_k")),
      avx2(config.get("vector_bits") == 256) {}

std::vector<Config> tilings(const GemmSize& size) {
  const int bits = has_avx2() ? 256 : 128;
  std::vector<Config> configs;
  for (const int m : {32, 128}) {
    for (const int n : {32, 256}) {
      for (const int k : {512, 2048}) {
        // A larger tile is no different once the smaller one covers the problem.
        if ((m > 32 && size.m <= 32) || (k > 512 && size.k <= 512)) continue;
        configs.push_back(
            {"cpu", {{"tile_m", m}, {"tile_n", n}, {"tile_k", k}, {"vector_bits", bits}}});
      }
    }
  }
  return configs;
}

std::string why_not_a_tiling(const Config& config) {
  for (const auto& given : config.fields) {
    if (std::none_of(std::begin(kFields), std::end(kFields),
                     [&](const Field& field) { return field.name == given.first; })) {
      return concat("the kernel has no field ", given.first);
    }
  }
  for (const auto& [name, least, most] : kFields) {
    const int value = config.get(name);
    if (value < least || value > most || (value & (value - 1)) != 0) {
      return concat(name, " must be a power of two from ", least, " to ", most);
    }
  }
  return Tiling(config).avx2 && !has_avx2() ? "vector_bits=256 needs AVX2" : "";
}

Cost tiling_cost(const Tiling& tiling, const GemmSize& size, const DeviceInfo& device) {
  constexpr double kProductsPerCycle = 10, kDecodesPerCycle = 1.5, kCyclesPerSum = 3;
  constexpr double kCacheBytesPerCycle = 24, kSpilledBytesPerCycle = 6;
  const double rows = std::min<int64_t>(tiling.m, size.m);
  const double columns = std::min<int64_t>(tiling.n, size.n);
  const double depth = std::min<int64_t>(tiling.k, size.k);
  const int64_t tasks = size.experts * ceil_div(size.m, tiling.m) * ceil_div(size.n, tiling.n);
  const double microseconds_per_cycle = ceil_div(tasks, device.processors) * 1e6 / device.clock_hz;
  const double products = rows * columns * size.k;
  const bool rows_fit = rows * depth * sizeof(float) <= device.l2_bytes / 2;

  Cost cost;
  cost.compute = (products / kProductsPerCycle + (rows + columns) * size.k / kDecodesPerCycle +
                  products / depth * kCyclesPerSum) *
                 microseconds_per_cycle;
  // The decoded rows are read again for every four columns: a byte a product.
  cost.cache =
      products / (rows_fit ? kCacheBytesPerCycle : kSpilledBytesPerCycle) * microseconds_per_cycle;
  cost.memory = size.experts * (size.bytes_per_weight * size.n + size.m) * size.k * 1e6 /
                device.memory_bytes_per_second;
  cost.overhead = 2;
  return cost;
}

}  // namespace paddle_tune::cpu
