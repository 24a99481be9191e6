// What a cost model predicts, and how a card's rates bear on it.
#pragma once

#include "core/device.h"

namespace paddle_tune {

// A call's predicted time by cause, in microseconds. Families count on tensor cores of full rate.
struct Cost {
  double compute = 0;   // The busiest processor's main loops.
  double memory = 0;    // Device-memory traffic at the card's bandwidth.
  double cache = 0;     // Traffic from L2 to the processors.
  double overhead = 0;  // Launch, pipeline fill, reduction and epilogues.

  // At the rate of this device's tensor cores.
  Cost on(const DeviceInfo& device) const {
    Cost cost = *this;
    cost.compute /= device.tensor_rate;
    return cost;
  }

  // The first three overlap, but never perfectly.
  double total() const;
};

// While one lives, total() on this thread is that of on(device). Families prune their candidates by
// total(), and so do it at the card's rate without knowing of it.
class PruningFor {
 public:
  explicit PruningFor(const DeviceInfo& device);
  ~PruningFor();
  PruningFor(const PruningFor&) = delete;
  PruningFor& operator=(const PruningFor&) = delete;

 private:
  double previous_rate_;
};

}  // namespace paddle_tune
