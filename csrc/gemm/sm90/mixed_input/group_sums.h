// Sums of x over each scale group, which the zero points multiply.
//
// A token's row holds them as the B operand of a 16-bit GEMM. Each sum is split in a high and a low
// part, so that it keeps at least 16 bits. For 16-bit zero points a group takes one word, of both
// parts in their dtype. float32 zero points are split in two as well, and the parts are bfloat16:
// four groups take 32 bytes, their high parts, each twice, and then their low parts likewise.
#pragma once

#include "core/integer.h"
#include "gemm/mixed_input.h"

namespace paddle_tune::gemm::mixed_input {

// The groups in the 32 bytes that one wgmma takes from a row, and in the 128 of a stage.
constexpr int groups_per_step(DType zero_points) { return zero_points == DType::kFloat32 ? 4 : 8; }
constexpr int groups_per_zero_stage(DType zero_points) { return 4 * groups_per_step(zero_points); }

constexpr int64_t group_sums_row_bytes(int64_t k, int groupsize, DType zero_points) {
  return ceil_div(ceil_div(k, groupsize), groups_per_step(zero_points)) * 32;
}

// From args.x into args.workspace.
void launch_group_sums(const Args& args, const DeviceInfo& device, Stream stream);

}  // namespace paddle_tune::gemm::mixed_input
