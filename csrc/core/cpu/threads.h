// The CPU back end's thread pool.
#pragma once

#include <cstdint>
#include <functional>

namespace paddle_tune::cpu {

// The cores that this process may use, by its affinity and its container's quota.
int thread_count();

// Runs task(0) to task(count - 1) in any order, and rethrows the first error. `work` is roughly
// the operations in all: a small job stays on this thread, as does any while the pool is busy.
void parallel_for(int64_t count, double work, const std::function<void(int64_t)>& task);

}  // namespace paddle_tune::cpu
