// The one lock over the process's table, choices, models and usage.
#pragma once

#include <mutex>

namespace paddle_tune {

// A fork waits for it, so a child never finds it held. Hold it briefly, and never twice.
[[nodiscard]] std::unique_lock<std::mutex> lock_state();

}  // namespace paddle_tune
