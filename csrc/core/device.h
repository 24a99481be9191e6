// Facts about the device that runs an op.
#pragma once

#include <cstdint>
#include <string>

namespace paddle_tune {

using Stream = void*;  // A cudaStream_t; ignored on the CPU.

constexpr int kCpu = -1;  // A device is kCpu or a CUDA ordinal.

struct DeviceInfo {
  int index = kCpu;
  std::string name;            // As the op-config file spells it: "NVIDIA_H200".
  int compute_capability = 0;  // 89, 90, ...; 0 on the CPU.
  int processors = 0;          // Multiprocessors, or CPU threads.
  int shared_bytes_per_block = 0;
  int shared_bytes_per_processor = 0;
  int64_t l2_bytes = 0;
  int64_t memory_bytes = 0;
  double clock_hz = 0;
  double memory_bytes_per_second = 0;  // The memory bus's peak.
};

// Read once a device, and safe inside a graph capture.
const DeviceInfo& device_info(int device);

}  // namespace paddle_tune
