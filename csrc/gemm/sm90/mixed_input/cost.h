// The Hopper kernel's cost model, and the configs that it finds worth timing.
#pragma once

#include "gemm/sm90/mixed_input/plan.h"

namespace paddle_tune::fp8int4 {

Cost wgmma_cost(const WgmmaChoice& choice, const Problem& problem, const DeviceInfo& device);

// `is_offered` narrows the choices, unless it is null.
std::vector<Config> wgmma_candidates(const Problem& problem, const DeviceInfo& device,
                                     bool (*is_offered)(const WgmmaChoice&) = nullptr);

}  // namespace paddle_tune::fp8int4
