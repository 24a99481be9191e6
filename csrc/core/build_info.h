// Facts about this build.
#pragma once

#include <optional>
#include <string>

namespace paddle_tune {

std::optional<std::string> cuda_version();    // Of the toolkit; none in a CPU-only build.
std::optional<std::string> driver_version();  // The newest CUDA that the driver runs, if any.
std::string compiler_version();
std::string kernel_version();  // A hash of the kernels' sources.

}  // namespace paddle_tune
