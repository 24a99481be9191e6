// From a usable choice and checked arguments to the Hopper kernel's launch.
#pragma once

#include "gemm/sm90/mixed_input/plan.h"

namespace paddle_tune::fp8int4 {

// All but what depends on the format of the weights.
WgmmaParams params_of(const WgmmaChoice& choice, const Args& args, const DeviceInfo& device);

void launch_wgmma(const void* kernel, const WgmmaChoice& choice, const WgmmaParams& p,
                  const DeviceInfo& device, Stream stream);

}  // namespace paddle_tune::fp8int4
