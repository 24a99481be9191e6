#include "core/cost.h"

#include <algorithm>
#include <utility>

namespace paddle_tune {
namespace {

thread_local double pruning_rate = 1;

}  // namespace

double Cost::total() const {
  const double computing = compute / pruning_rate;
  const double longest = std::max({computing, memory, cache});
  return longest + 0.1 * (computing + memory + cache - longest) + overhead;
}

PruningFor::PruningFor(const DeviceInfo& device)
    : previous_rate_(std::exchange(pruning_rate, device.tensor_rate)) {}

PruningFor::~PruningFor() { pruning_rate = previous_rate_; }

}  // namespace paddle_tune
