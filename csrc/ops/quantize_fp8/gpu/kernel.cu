// Activations to e4m3. A thread takes 16 values at a time. Per group, eight lanes share a scale;
// per token, a block does, and holds the first 32768 values of its row in registers.
#include <cuda_fp8.h>

#include <algorithm>

#include "core/integer.h"
#include "cuda/convert.cuh"
#include "cuda/launch.h"
#include "ops/quantize_fp8/problem.h"

namespace paddle_tune::quantize_fp8 {
namespace {

constexpr int kValues = 16;
constexpr int kGroupLanes = 128 / kValues;
constexpr int kGroupThreads = 256;
constexpr int kMostRowThreads = 1024;

template <DType kDType>
struct Piece {
  static constexpr int kLoads = kValues * size_of(kDType) / sizeof(uint4);
  uint4 bits[kLoads] = {};

  __device__ void load(const Args& args, int64_t index) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i)
      bits[i] = static_cast<const uint4*>(args.x)[index * kLoads + i];
  }

  __device__ float2 pair(int i) const {
    if constexpr (kDType == DType::kFloat32) return reinterpret_cast<const float2*>(bits)[i];
    return cuda::unpack_pair(reinterpret_cast<const uint32_t*>(bits)[i], kDType);
  }

  __device__ float absmax() const {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < kValues / 2; ++i) {
      largest = fmaxf(largest, fmaxf(fabsf(pair(i).x), fabsf(pair(i).y)));
    }
    return largest;
  }

  __device__ void store(const Args& args, int64_t index, float inverse) const {
    uint32_t words[4] = {};
#pragma unroll
    for (int i = 0; i < kValues / 2; ++i) {
      const float2 scaled = {pair(i).x * inverse, pair(i).y * inverse};
      words[i / 2] |= uint32_t{__nv_cvt_float2_to_fp8x2(scaled, __NV_SATFINITE, __NV_E4M3)}
                      << i % 2 * 16;
    }
    static_cast<uint4*>(args.out)[index] = {words[0], words[1], words[2], words[3]};
  }
};

__device__ float scale_of(float absmax) { return fmaxf(absmax, kSmallestAbsmax) / kLargestE4M3; }

template <int kLanes>
__device__ float largest_among(float value) {
#pragma unroll
  for (int step = 1; step < kLanes; step *= 2) {
    value = fmaxf(value, __shfl_xor_sync(cuda::kAllLanes, value, step));
  }
  return value;
}

template <DType kDType>
__global__ void __launch_bounds__(kGroupThreads) per_group(const Args args) {
  const int64_t thread = int64_t{blockIdx.x} * kGroupThreads + threadIdx.x;
  const int64_t group = thread / kGroupLanes;
  const int64_t pieces = args.k / kValues, groups = ceil_div(pieces, kGroupLanes);
  int64_t index = thread;
  bool real = group < args.m * groups;
  if (pieces % kGroupLanes) {
    const int64_t row = group / groups, within = thread - row * groups * kGroupLanes;
    index = row * pieces + within;
    real = real && within < pieces;
  }
  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();
  Piece<kDType> piece;
  if (real) piece.load(args, index);
  const float scale = scale_of(largest_among<kGroupLanes>(piece.absmax()));
  if (!real) return;
  piece.store(args, index, 1 / scale);
  if (thread % kGroupLanes == 0) args.scales[group] = scale;
}

template <DType kDType>
__global__ void __launch_bounds__(kMostRowThreads, 1) per_token(const Args args) {
  __shared__ float warp_largest[kMostRowThreads / cuda::kWarpSize];
  const int pieces = args.k / kValues, lane = threadIdx.x % cuda::kWarpSize;
  const int64_t first = int64_t{blockIdx.x} * pieces;
  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();
  Piece<kDType> kept[2], piece;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int at = threadIdx.x + i * blockDim.x;
    if (at < pieces) kept[i].load(args, first + at);
  }
  float largest = fmaxf(kept[0].absmax(), kept[1].absmax());
  for (int at = threadIdx.x + 2 * blockDim.x; at < pieces; at += blockDim.x) {
    piece.load(args, first + at);
    largest = fmaxf(largest, piece.absmax());
  }
  largest = largest_among<cuda::kWarpSize>(largest);
  if (lane == 0) warp_largest[threadIdx.x / cuda::kWarpSize] = largest;
  __syncthreads();
  largest = lane < blockDim.x / cuda::kWarpSize ? warp_largest[lane] : 0;
  const float scale = scale_of(largest_among<cuda::kWarpSize>(largest)), inverse = 1 / scale;
  if (threadIdx.x == 0) args.scales[blockIdx.x] = scale;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int at = threadIdx.x + i * blockDim.x;
    if (at < pieces) kept[i].store(args, first + at, inverse);
  }
  for (int at = threadIdx.x + 2 * blockDim.x; at < pieces; at += blockDim.x) {
    piece.load(args, first + at);
    piece.store(args, first + at, inverse);
  }
}

template <DType kDType>
void launch(const Args& args, const DeviceInfo& device, Stream stream) {
  if (args.groupsize) {
    const int64_t threads = args.m * ceil_div(args.k, args.groupsize) * kGroupLanes;
    return cuda::launch_kernel(reinterpret_cast<void*>(per_group<kDType>), &args,
                               {ceil_div(threads, kGroupThreads), kGroupThreads}, device, stream);
  }
  const int threads =
      std::min<int64_t>(round_up(ceil_div(args.k, 2 * kValues), cuda::kWarpSize), kMostRowThreads);
  cuda::launch_kernel(reinterpret_cast<void*>(per_token<kDType>), &args, {args.m, threads}, device,
                      stream);
}

}  // namespace

void run_on_gpu(const Args& args, const DeviceInfo& device, Stream stream) {
  if (args.dtype == DType::kFloat32) return launch<DType::kFloat32>(args, device, stream);
  if (args.dtype == DType::kFloat16) return launch<DType::kFloat16>(args, device, stream);
  launch<DType::kBFloat16>(args, device, stream);
}

}  // namespace paddle_tune::quantize_fp8
