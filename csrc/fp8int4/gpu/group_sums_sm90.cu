// A warp takes 2048 values of a row, 16 a lane at a time; the lanes of a group add up by shuffles.
#include <cuda_fp8.h>

#include "cuda/convert.cuh"
#include "cuda/launch.h"
#include "fp8int4/gpu/group_sums.h"

namespace paddle_tune::fp8int4 {
namespace {

constexpr int kWarps = 4;
constexpr int kLaneValues = 16;
constexpr int kPasses = 4;
constexpr int kPassValues = cuda::kWarpSize * kLaneValues;

struct Params {
  const char* x;
  char* sums;
  int64_t row_bytes;
  unsigned m, k, pieces;  // Of a row.
  int groupsize;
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

__global__ void __launch_bounds__(kWarps* cuda::kWarpSize) group_sums_kernel(const Params p) {
  const unsigned piece = blockIdx.x * kWarps + threadIdx.x / cuda::kWarpSize;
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
    const int64_t byte = group / 4 * 32 + group % 4 * 4;
    if (k & (p.groupsize - 1) || byte >= p.row_bytes) continue;
    const uint32_t parts = cuda::split_in_bfloat16(sum);
    auto* words = reinterpret_cast<uint32_t*>(p.sums + row * p.row_bytes + byte);
    words[0] = __byte_perm(parts, 0, 0x1010);
    words[4] = __byte_perm(parts, 0, 0x3232);
  }
}

}  // namespace

void launch_group_sums(const void* x, int64_t m, int64_t k, int groupsize, void* sums,
                       const DeviceInfo& device, Stream stream) {
  const int64_t pieces = ceil_div(k, kPasses * kPassValues);
  const Params params{static_cast<const char*>(x),
                      static_cast<char*>(sums),
                      group_sums_row_bytes(k, groupsize),
                      static_cast<unsigned>(m),
                      static_cast<unsigned>(k),
                      static_cast<unsigned>(pieces),
                      groupsize};
  cuda::launch_kernel(reinterpret_cast<void*>(group_sums_kernel), &params,
                      {ceil_div(m * pieces, kWarps), kWarps * cuda::kWarpSize}, device, stream);
}

}  // namespace paddle_tune::fp8int4
