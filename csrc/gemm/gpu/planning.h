// Host rules that the kernel families share. None needs a GPU, so configs can be listed, checked
// and ranked for a card that is only described.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <string>
#include <vector>

#include "core/config.h"
#include "core/device.h"
#include "cuda/tiling.h"

namespace paddle_tune::gemm {

// Empty if the config has no field beyond these.
std::string why_unknown_field(const Config& config, std::initializer_list<std::string_view> known);

cuda::Raster raster_of(int64_t rows, int tile_rows, int64_t n, int tile_channels,
                       int64_t x_row_bytes, const DeviceInfo& device);

// The configs of the cheapest choices: those within `factor` of the best, but at most `most`.
template <class Choice>
std::vector<Config> cheapest(std::vector<std::pair<double, Choice>> costed, double factor,
                             size_t most) {
  std::stable_sort(costed.begin(), costed.end(),
                   [](const auto& a, const auto& b) { return a.first < b.first; });
  std::vector<Config> configs;
  for (const auto& [us, choice] : costed) {
    if (configs.size() == most || us > factor * costed.front().first) break;
    configs.push_back(choice.config());
  }
  return configs;
}

}  // namespace paddle_tune::gemm
