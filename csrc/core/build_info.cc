#include "core/build_info.h"

#ifdef PADDLE_TUNE_CUDA
#include <cuda_runtime_api.h>
#endif

#include <algorithm>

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
std::vector<int> cuda_archs() { return {PADDLE_TUNE_CUDA_ARCHS}; }

void check_is_built_for(const DeviceInfo& gpu) {
  const std::vector<int> archs = cuda_archs();
  if (archs.empty() || std::count(archs.begin(), archs.end(), gpu.compute_capability)) return;
  std::string built;
  for (const int arch : archs) built += concat(built.empty() ? "" : ",", arch);
  fail(gpu.name, " is sm_", gpu.compute_capability,
       ", but paddle_tune was built with PADDLE_TUNE_CUDA_ARCHS=", built,
       "; install it again with that unset, or set to native");
}

}  // namespace paddle_tune
