// How an op is to run, apart from its operands.
#pragma once

#include <cstddef>
#include <functional>
#include <string_view>

#include "core/device.h"

namespace paddle_tune {

struct CallOptions {
  Stream stream = nullptr;
  std::string_view config;  // Forces this config, unless empty.
  // Returns device memory that stays valid for the work that this call puts on the stream. Called
  // at most once, and only if the config needs it. Left empty, CUDA's stream-ordered pool is used.
  std::function<void*(size_t bytes)> allocate_workspace;
};

}  // namespace paddle_tune
