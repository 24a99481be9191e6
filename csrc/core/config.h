// A kernel config: a kernel family's name and named integers, "kernel=wgmma tile_n=128 split_k=4".
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace paddle_tune {

struct Config {
  std::string kernel;
  std::vector<std::pair<std::string, int>> fields;

  int get(std::string_view name, int fallback = 0) const {
    for (const auto& [field, value] : fields) {
      if (field == name) return value;
    }
    return fallback;
  }
};

std::string format_config(const Config& config);
Config parse_config(std::string_view text);  // Throws a ValueError.

}  // namespace paddle_tune
