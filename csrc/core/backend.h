// What a kernel family offers an op: its configs, their predicted cost, and the launch.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "core/config.h"
#include "core/cost.h"
#include "core/device.h"

namespace paddle_tune {

// Args holds a Problem named `problem` and the call's checked pointers.
template <class Problem, class Args>
class Backend {
 public:
  virtual ~Backend() = default;

  // The value of `kernel=` in this family's configs.
  virtual std::string_view kernel() const = 0;
  virtual bool runs_on(const DeviceInfo& device) const = 0;

  // The legal configs that are worth timing. Never empty on a device that it runs on.
  virtual std::vector<Config> candidates(const Problem& problem,
                                         const DeviceInfo& device) const = 0;

  // Empty when the config can run the problem, else the reason. The answer never depends on M.
  virtual std::string why_unusable(const Config& config, const Problem& problem,
                                   const DeviceInfo& device) const = 0;

  // The rest take only usable configs and problems that are not empty.
  virtual Cost cost(const Config& config, const Problem& problem,
                    const DeviceInfo& device) const = 0;
  virtual size_t workspace_bytes(const Config&, const Problem&) const { return 0; }

  // The device is current. Neither allocates nor synchronises, so a graph can capture it.
  virtual void launch(const Config& config, const Args& args, const DeviceInfo& device,
                      Stream stream) const = 0;
};

}  // namespace paddle_tune
