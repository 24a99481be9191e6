// Facts about this build.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/device.h"

namespace paddle_tune {

std::optional<std::string> cuda_version();    // Of the toolkit; none in a CPU-only build.
std::optional<std::string> driver_version();  // The newest CUDA that the driver runs, if any.
std::string compiler_version();
std::string kernel_version();  // A hash of the kernels' sources.

// The compute capabilities that PADDLE_TUNE_CUDA_ARCHS limited the kernels to; none if it did not.
std::vector<int> cuda_archs();
// Throws a ValueError for a GPU that is not among them.
void check_is_built_for(const DeviceInfo& gpu);

}  // namespace paddle_tune
