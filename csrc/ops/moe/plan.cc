#include "ops/moe/plan.h"

#include <algorithm>

#include "core/checks.h"
#include "gemm/block_scaled.h"
#include "gemm/sm90/mixed_input/group_sums.h"
#include "ops/fp8int4/weights.h"
#include "ops/moe/steps.h"

namespace paddle_tune::moe {
namespace {

constexpr size_t kAlignment = 256;

void check_count(const char* name, int64_t count, int64_t least, int64_t most = kLargestSize) {
  if (count >= least && count <= most) return;
  fail(name, " is ", count, ", but must be from ", least, " to ", most);
}

}  // namespace

int64_t chunk_tokens(int64_t tokens, int64_t top_k) {
  check_count("the count of tokens", tokens, 0);
  check_count("top_k", top_k, 1, kLargestTopK);
  return tokens ? ceil_div(tokens, ceil_div(tokens, kMostChunkChoices / top_k)) : 0;
}

Plan::Plan(int64_t choices, int64_t hidden, int64_t intermediate, int64_t experts) {
  const auto take = [&](size_t size) {
    const size_t start = bytes;
    bytes += round_up(size, kAlignment);
    return start;
  };
  const auto scale_bytes = [&](int64_t k) {
    return choices * ceil_div(k, gemm::block_scaled::kBlock) * sizeof(float);
  };
  rows = take(choices * sizeof(int32_t));
  ends = take(experts * sizeof(int32_t));
  activations = take(choices * intermediate);
  activation_scales = take(scale_bytes(intermediate));
  down_out = scattered = take(choices * hidden);
  scattered_scales = take(scale_bytes(hidden));
  gate_up_out = take(choices * 2 * intermediate * size_of(DType::kBFloat16));
  bytes = std::max(bytes,
                   round_up(down_out + choices * hidden * size_of(DType::kBFloat16), kAlignment));
}

size_t workspace_bytes(int64_t tokens, int64_t top_k, int64_t hidden, int64_t intermediate,
                       int64_t experts, int groupsize, bool zero_points) {
  check_count("hidden", hidden, 1);
  check_count("intermediate", intermediate, 1);
  check_count("experts", experts, 1);
  const int64_t choices = chunk_tokens(tokens, top_k) * top_k;
  if (choices == 0) return 0;
  size_t bytes = Plan(choices, hidden, intermediate, experts).bytes;
  if (fp8int4::checked_groupsize(groupsize) == 0 || !zero_points) return bytes;
  // Hopper's wide tiles keep the sums of x over each scale group.
  for (const int64_t k : {hidden, intermediate}) {
    const size_t row = gemm::mixed_input::group_sums_row_bytes(k, groupsize, DType::kFloat32);
    bytes += round_up(choices * row, kAlignment);
  }
  return bytes;
}

}  // namespace paddle_tune::moe
