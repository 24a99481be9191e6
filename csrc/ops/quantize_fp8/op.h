// What `moe` shares with swiglu_fp8.
#pragma once

#include "core/schema.h"
#include "ops/quantize_fp8/problem.h"

namespace paddle_tune::quantize_fp8 {

void check_activation(const Swiglu& activation);

// For operands that derive from Swiglu.
template <class Operands>
Describe<Operands> with_activation(Describe<Operands> op) {
  return op.attribute("alpha", &Swiglu::alpha)
      .attribute("limit", &Swiglu::limit)
      .attribute("up_offset", &Swiglu::up_offset);
}

// Launches what has a run_on_cpu and a run_on_gpu. The device is current.
template <class Step>
void run_on(const DeviceInfo& device, [[maybe_unused]] Stream stream, const Step& step) {
  if (device.index == kCpu) return run_on_cpu(step);
#ifdef PADDLE_TUNE_CUDA
  run_on_gpu(step, device, stream);
#endif
}

}  // namespace paddle_tune::quantize_fp8
