// Sums of x over each group of K, which the zero points multiply.
//
// A token's row holds them as the B operand of a bfloat16 GEMM. Each sum is split in a high and a
// low part, so that it keeps 16 bits. Four groups take 32 bytes: their high parts, each twice (for
// the two parts of a zero point), then their low parts likewise.
#pragma once

#include "core/device.h"
#include "core/integer.h"

namespace paddle_tune::fp8int4 {

constexpr int64_t group_sums_row_bytes(int64_t k, int groupsize) {
  return ceil_div(ceil_div(k, groupsize), 4) * 32;
}

void launch_group_sums(const void* x, int64_t m, int64_t k, int groupsize, void* sums,
                       const DeviceInfo& device, Stream stream);

}  // namespace paddle_tune::fp8int4
