// Makes a GEMM's x, from rows as they are or through a gated activation.
#include <algorithm>

#include "cuda/launch.h"
#include "ops/quantize_fp8/gpu/rows.cuh"

namespace paddle_tune::quantize_fp8 {
namespace {

constexpr int kUsualThreads = 256;

// Scale groups need no row, so this takes them as one long list.
template <DType kDType>
__global__ void __launch_bounds__(kUsualThreads) per_group(const Args args) {
  if constexpr (!is_built_here(DType::kFloat8E4M3)) __trap();
  const int64_t thread = int64_t{blockIdx.x} * kUsualThreads + threadIdx.x;
  const int64_t group = thread / kGroupLanes;
  const int64_t pieces = args.k / kPieceValues, groups = ceil_div(pieces, kGroupLanes);
  int64_t index = thread;
  bool real = group < args.m * groups;
  if (pieces % kGroupLanes) {
    const int64_t row = group / groups, within = thread - row * groups * kGroupLanes;
    index = row * pieces + within;
    real = real && within < pieces;
  }
  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();
  const auto piece = real ? Piece<kDType>::at(args.x, index) : Piece<kDType>{};
  const float scale = scale_of(largest_among<kGroupLanes>(piece.absmax()));
  if (!real) return;
  static_cast<uint4*>(args.out)[index] = piece.to_e4m3(1 / scale);
  if (thread % kGroupLanes == 0) args.scales[group] = scale;
}

// With float16's pending scales, a piece needs more registers than so many threads have.
constexpr int most_threads(DType out, bool swiglu) {
  return swiglu && out == DType::kFloat16 ? kMostRowThreads / 2 : kMostRowThreads;
}

// As it is, or through SwiGLU without a bias. Only float16 rows have pending scales.
template <DType kDType, DType kOut, bool kSwiglu>
struct Row {
  static constexpr bool kHasScales = kSwiglu && kOut == DType::kFloat16;
  const Args& args;
  int64_t row;
  int pieces;
  bool is_real;
  float row_scale = 1;
  const float* channel_scales = nullptr;  // Its expert's.

  __device__ Row(const Args& args, int64_t row)
      : args(args),
        row(row),
        pieces(args.k / kPieceValues),
        is_real(row < args.m && args.routing.is_real(row)) {
    if (!kHasScales || row >= args.m) return;
    row_scale = args.pending.row_scales[row] * args.pending.factor;
    channel_scales = args.pending.channel_scales + 2 * args.k * args.routing.expert_of(row);
  }

  // Pair i of piece `at`, among the row's gates and ups.
  __device__ float2 finished(const Piece<kDType>& stored, int at, int i) const {
    if constexpr (!kHasScales) return stored.pair(i);
    const float2 scales = Piece<DType::kFloat32>::at(channel_scales, at).pair(i);
    return {stored.pair(i).x * scales.x * row_scale, stored.pair(i).y * scales.y * row_scale};
  }

  __device__ auto load(int at) const {
    if constexpr (kSwiglu) {
      const auto gates = Piece<kDType>::at(args.x, 2 * row * pieces + at);
      const auto ups = Piece<kDType>::at(args.x, (2 * row + 1) * pieces + at);
      gemm::Activation activation = args.activation;
      activation.gate = gemm::Gate::kSilu;
      Piece<DType::kFloat32> piece;
#pragma unroll
      for (int i = 0; i < kPieceValues / 2; ++i) {
        const float2 gate = finished(gates, at, i), up = finished(ups, pieces + at, i);
        reinterpret_cast<float2*>(piece.bits)[i] = {activation(gate.x, up.x),
                                                    activation(gate.y, up.y)};
      }
      return piece;
    } else {
      return Piece<kDType>::at(args.x, row * pieces + at);
    }
  }
  __device__ void prepare() const {}
  template <class Narrowed>
  __device__ void store(int at, const Narrowed& piece) const {
    piece.store(args.out, row * pieces + at);
  }
  __device__ void store_scale(int index, float scale) const {
    args.scales[row * (args.groupsize ? ceil_div(pieces, kGroupLanes) : 1) + index] = scale;
  }
};

// Any gate, with whatever is pending. These are rare, so one small kernel serves every dtype. A CTA
// takes a row, and a warp 128 values at a time. For a row's scale it works them out twice.
__global__ void __launch_bounds__(kMostRowThreads, 1) any_gate(const __grid_constant__ Args args) {
  constexpr int kValues = 4;
  __shared__ float warp_largest[kMostRowThreads / cuda::kWarpSize];
  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();
  const int64_t row = blockIdx.x;
  if (!args.routing.is_real(row)) return;
  const Pending& pending = args.pending;
  const float row_scale = pending.row_scales ? pending.row_scales[row] * pending.factor : 1;
  const int64_t expert = pending.bias || pending.row_scales ? args.routing.expert_of(row) : 0;
  const auto finished = [&](int64_t column) {
    const float2 pair = cuda::load_global_pair(args.x, 2 * row * args.k + column, args.dtype);
    const int64_t channel = 2 * expert * args.k + column;
    float2 scale = {1, 1}, bias = {0, 0};
    if (pending.channel_scales) {
      scale = cuda::load_global_pair(pending.channel_scales, channel, DType::kFloat32);
    }
    if (pending.bias) bias = cuda::load_global_pair(pending.bias, channel, pending.bias_dtype);
    return float2{pair.x * scale.x * row_scale + bias.x, pair.y * scale.y * row_scale + bias.y};
  };
  const bool is_fp8 = args.out_dtype == DType::kFloat8E4M3;
  const bool has_row_scale = !args.groupsize && args.out_dtype != DType::kBFloat16;
  const int lane = cuda::lane_index();
  float scale = 1;
#pragma unroll 1
  for (bool stores = !has_row_scale;; stores = true) {
    float largest = 0;
#pragma unroll 1
    for (int64_t k = threadIdx.x * kValues; k - lane * kValues < args.k;
         k += blockDim.x * kValues) {
      float values[kValues] = {};
      if (args.groupsize) largest = 0;
#pragma unroll
      for (int i = 0; i < kValues; i += 2) {
        const int64_t column =
            min(k, args.k - kValues) + i;  // A repeat leaves the largest as it is.
        const float2 gate = finished(column), up = finished(args.k + column);
        values[i] = args.activation(gate.x, up.x);
        values[i + 1] = args.activation(gate.y, up.y);
        largest = fmaxf(largest, fmaxf(fabsf(values[i]), fabsf(values[i + 1])));
      }
      if (args.groupsize) {
        scale = scale_of(largest_among<cuda::kWarpSize>(largest));
        if (lane == 0) args.scales[row * ceil_div(args.k, 128) + k / 128] = scale;
      }
      if (!stores || k >= args.k) continue;
      for (float& value : values) value *= 1 / scale;
      const int64_t index = (row * args.k + k) / kValues;
      if (is_fp8) {
        static_cast<uint32_t*>(args.out)[index] =
            two_e4m3({values[0], values[1]}) | two_e4m3({values[2], values[3]}) << 16;
      } else {
        static_cast<uint2*>(args.out)[index] = {
            cuda::pack_pair(values[0], values[1], args.out_dtype),
            cuda::pack_pair(values[2], values[3], args.out_dtype)};
      }
    }
    if (stores) return;
    largest = largest_among<cuda::kWarpSize>(largest);
    if (lane == 0) warp_largest[threadIdx.x / cuda::kWarpSize] = largest;
    __syncthreads();
    largest = largest_among<cuda::kWarpSize>(
        lane * cuda::kWarpSize < blockDim.x ? warp_largest[lane] : 0);
    scale = is_fp8 ? scale_of(largest) : scale_of<DType::kFloat16>(largest);
    if (threadIdx.x == 0) args.scales[row] = scale;
  }
}

struct RowParams {
  Args args;
  unsigned threads, rows;  // A row's threads, and a CTA's rows.
};

template <DType kDType, DType kOut, bool kSwiglu, int kKept>
__global__ void __launch_bounds__(most_threads(kOut, kSwiglu), 1)
    per_row(const __grid_constant__ RowParams p) {
  if constexpr (!is_built_here(kOut)) __trap();
  const int64_t row = int64_t{blockIdx.x} * p.rows + threadIdx.x / p.threads;
  // A gate stands between two GEMMs, and is too short to hide the second one's start by itself.
  if constexpr (kSwiglu) cuda::let_next_kernel_start();
  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();
  quantize_row<kOut, kKept>(Row<kDType, kOut, kSwiglu>(p.args, row), kSwiglu && p.args.groupsize,
                            threadIdx.x % p.threads, p.threads);
}

template <DType kDType, DType kOut, bool kSwiglu, int kKept>
void launch_rows(const Args& args, const DeviceInfo& device, Stream stream) {
  const unsigned threads =
      std::min(row_threads(args.m, args.k, kKept, device), most_threads(kOut, kSwiglu));
  RowParams p{args, threads, std::max(kUsualThreads / threads / 2 * 2, 1u)};  // Whole warps.
  // A few rows take less time than finding out which are real.
  if (!args.pending.channel_scales && args.m * threads <= 512 * device.processors) {
    p.args.routing = {};
  }
  cuda::launch_kernel(reinterpret_cast<void*>(per_row<kDType, kOut, kSwiglu, kKept>), &p,
                      {ceil_div(args.m, p.rows), static_cast<int>(threads * p.rows)}, device,
                      stream);
}

template <DType kDType, DType kOut = DType::kFloat8E4M3>
void launch(const Args& args, const DeviceInfo& device, Stream stream) {
  if (args.groupsize && !args.gated) {
    const int64_t threads = args.m * ceil_div(args.k, args.groupsize) * kGroupLanes;
    return cuda::launch_kernel(reinterpret_cast<void*>(per_group<kDType>), &args,
                               {ceil_div(threads, kUsualThreads), kUsualThreads}, device, stream);
  }
  if constexpr (kOut != DType::kBFloat16) {
    if (!args.gated) return launch_rows<kDType, kOut, false, 2>(args, device, stream);
  }
  // A gate's pieces are float32, so a thread keeps one. But a multiprocessor must hold several long
  // rows, or it has nothing to do while one loads. Two pieces of a float32 x would spill.
  if constexpr (kDType != DType::kFloat32 && kOut != DType::kBFloat16) {
    if (args.k >= 2048 &&
        row_threads(args.m, args.k, 2, device) < row_threads(args.m, args.k, 1, device)) {
      return launch_rows<kDType, kOut, true, 2>(args, device, stream);
    }
  }
  launch_rows<kDType, kOut, true, 1>(args, device, stream);
}

template <DType kDType>
void launch_16_bit(const Args& args, const DeviceInfo& device, Stream stream) {
  if (args.out_dtype == kDType) return launch<kDType, kDType>(args, device, stream);
  launch<kDType>(args, device, stream);
}

}  // namespace

void run_on_gpu(const Args& args, const DeviceInfo& device, Stream stream) {
  if (args.gated && (args.activation.gate != gemm::Gate::kSilu || args.pending.bias ||
                     (args.pending.row_scales && args.out_dtype != DType::kFloat16))) {
    const int most = args.m < 2 * device.processors ? kMostRowThreads : kUsualThreads;
    const int threads = std::min<int64_t>(round_up(args.k / 4, cuda::kWarpSize), most);
    return cuda::launch_kernel(reinterpret_cast<void*>(any_gate), &args, {args.m, threads}, device,
                               stream);
  }
  if (args.dtype == DType::kFloat32 && args.out_dtype == DType::kFloat16) {
    return launch_rows<DType::kFloat32, DType::kFloat16, false, 2>(args, device, stream);
  }
  if (args.dtype == DType::kFloat32) return launch<DType::kFloat32>(args, device, stream);
  if (args.dtype == DType::kFloat16) return launch_16_bit<DType::kFloat16>(args, device, stream);
  launch_16_bit<DType::kBFloat16>(args, device, stream);
}

}  // namespace paddle_tune::quantize_fp8
