// A warp takes a piece of a row, 16 values a lane at a time; the lanes of a group add up by
// shuffles.
#include <cuda_fp8.h>

#include "cuda/convert.cuh"
#include "cuda/launch.h"
#include "gemm/sm90/mixed_input/group_sums.h"

namespace paddle_tune::gemm::mixed_input {
namespace {

constexpr int kMostWarps = 32;
constexpr int kLaneValues = 16;
constexpr int kPassValues = cuda::kWarpSize * kLaneValues;  // Two passes fill whole steps of a row.

struct Params {
  const char* x;
  char* sums;
  int64_t row_bytes;
  unsigned m, k, pieces;  // Of a row.
  int groupsize;
  DType zero_points;
};

__device__ float sum_of(uint4 values) {
  const uint32_t words[] = {values.x, values.y, values.z, values.w};
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const auto pair = static_cast<__nv_fp8x2_storage_t>(words[i / 2] >> i % 2 * 16);
    const float2 both = __half22float2(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3));
    sum += both.x + both.y;
  }
  return sum;
}

template <int kPasses>
__global__ void __launch_bounds__(kMostWarps* cuda::kWarpSize) group_sums_kernel(const Params p) {
  const unsigned piece =
      blockIdx.x * (blockDim.x / cuda::kWarpSize) + threadIdx.x / cuda::kWarpSize;
  const int64_t row = piece / p.pieces;
  const unsigned first =
      piece % p.pieces * kPasses * kPassValues + cuda::lane_index() * kLaneValues;
  cuda::let_next_kernel_start();
  cuda::wait_for_previous_kernel();
  if (row >= p.m) return;
  uint4 values[kPasses] = {};
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    const unsigned k = first + pass * kPassValues;
    if (k < p.k) values[pass] = *reinterpret_cast<const uint4*>(p.x + row * p.k + k);
  }
#pragma unroll
  for (int pass = 0; pass < kPasses; ++pass) {
    float sum = sum_of(values[pass]);
    for (int lanes = 1; lanes * kLaneValues < p.groupsize; lanes *= 2) {
      sum += __shfl_xor_sync(cuda::kAllLanes, sum, lanes);
    }
    const unsigned k = first + pass * kPassValues, group = k >> __ffs(p.groupsize) - 1;
    const bool is_split = p.zero_points == DType::kFloat32;
    const int64_t byte = is_split ? group / 4 * 32 + group % 4 * 4 : group * 4;
    if (k & (p.groupsize - 1) || byte >= p.row_bytes) continue;
    const uint32_t parts = cuda::split_in_two(sum, is_split ? DType::kBFloat16 : p.zero_points);
    auto* words = reinterpret_cast<uint32_t*>(p.sums + row * p.row_bytes + byte);
    words[0] = is_split ? __byte_perm(parts, 0, 0x1010) : parts;
    if (is_split) words[4] = __byte_perm(parts, 0, 0x3232);
  }
}

}  // namespace

void launch_group_sums(const Args& args, const DeviceInfo& device, Stream stream) {
  const Problem& problem = args.problem;
  // A small x is a matter of latency, so its warps take a short piece each.
  const int passes = problem.x_rows() * problem.k <= 1 << 20 ? 2 : 4;
  const int64_t pieces = ceil_div(problem.k, passes * kPassValues);
  const Params params{static_cast<const char*>(args.x),
                      static_cast<char*>(args.workspace),
                      group_sums_row_bytes(problem.k, problem.groupsize, args.scale_dtype),
                      static_cast<unsigned>(problem.x_rows()),
                      static_cast<unsigned>(problem.k),
                      static_cast<unsigned>(pieces),
                      problem.groupsize,
                      args.scale_dtype};
  const auto kernel = passes == 2 ? group_sums_kernel<2> : group_sums_kernel<4>;
  // CTAs would crowd on the few multiprocessors that the previous GEMM leaves free. Unless x is
  // tiny or takes several waves, each reserves so much shared memory that it has a multiprocessor
  // to itself.
  const int64_t all_warps = problem.x_rows() * pieces;
  const int64_t spread_warps = ceil_div(all_warps, device.processors);
  const bool spreads = spread_warps >= 4 && spread_warps <= kMostWarps;
  const int warps = spreads ? spread_warps : 4;
  cuda::launch_kernel(reinterpret_cast<void*>(kernel), &params,
                      {ceil_div(all_warps, warps), warps * cuda::kWarpSize,
                       spreads ? device.shared_bytes_per_processor / 2 : 0},
                      device, stream);
}

}  // namespace paddle_tune::gemm::mixed_input
