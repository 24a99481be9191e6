#include "core/build_info.h"

#ifdef PADDLE_TUNE_CUDA
#include <cuda_runtime_api.h>
#endif

#include "core/error.h"

namespace paddle_tune {

#ifdef PADDLE_TUNE_CUDA

static std::string dotted(int version) { return concat(version / 1000, '.', version % 1000 / 10); }

std::optional<std::string> cuda_version() { return dotted(CUDART_VERSION); }

std::optional<std::string> driver_version() {
  int version = 0;
  if (cudaDriverGetVersion(&version) != cudaSuccess || version == 0) return std::nullopt;
  return dotted(version);
}

#else

std::optional<std::string> cuda_version() { return std::nullopt; }
std::optional<std::string> driver_version() { return std::nullopt; }

#endif

std::string compiler_version() { return __VERSION__; }
std::string kernel_version() { return PADDLE_TUNE_KERNEL_VERSION; }

}  // namespace paddle_tune
