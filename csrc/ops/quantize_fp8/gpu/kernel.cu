// Activations to e4m3, as they are or through SwiGLU.
#include <algorithm>

#include "cuda/launch.h"
#include "ops/quantize_fp8/gpu/rows.cuh"

namespace paddle_tune::quantize_fp8 {
namespace {

constexpr int kUsualThreads = 256;

// Scale groups need no row, so this takes them as one long list.
template <DType kDType>
__global__ void __launch_bounds__(kUsualThreads) per_group(const Args args) {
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

template <DType kDType, bool kSwiglu>
struct Row {
  const Args& args;
  int64_t row;
  int pieces;
  bool is_real;

  __device__ auto load(int at) const {
    if constexpr (kSwiglu) {
      const auto gate = Piece<kDType>::at(args.x, 2 * row * pieces + at);
      const auto up = Piece<kDType>::at(args.x, (2 * row + 1) * pieces + at);
      Piece<DType::kFloat32> piece;
#pragma unroll
      for (int i = 0; i < kPieceValues / 2; ++i) {
        reinterpret_cast<float2*>(piece.bits)[i] = {args.activation(gate.pair(i).x, up.pair(i).x),
                                                    args.activation(gate.pair(i).y, up.pair(i).y)};
      }
      return piece;
    } else {
      return Piece<kDType>::at(args.x, row * pieces + at);
    }
  }
  __device__ void prepare() const {}
  __device__ void store(int at, uint4 bytes) const {
    static_cast<uint4*>(args.out)[row * pieces + at] = bytes;
  }
  __device__ void store_scale(int index, float scale) const {
    args.scales[row * (args.groupsize ? ceil_div(pieces, kGroupLanes) : 1) + index] = scale;
  }
};

struct RowParams {
  Args args;
  unsigned threads, rows;  // A row's threads, and a CTA's rows.
};

template <DType kDType, bool kSwiglu, int kKept>
__global__ void __launch_bounds__(kMostRowThreads, 1) per_row(const __grid_constant__ RowParams p) {
  const Args& args = p.args;
  const int64_t row = int64_t{blockIdx.x} * p.rows + threadIdx.x / p.threads;
  // SwiGLU stands between two GEMMs, and is too short to hide the second one's start by itself.
  if constexpr (kSwiglu) cuda::let_next_kernel_start();
  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();
  const int64_t rows = args.real_rows ? *args.real_rows : args.m;
  quantize_row<kKept>(
      Row<kDType, kSwiglu>{args, row, static_cast<int>(args.k / kPieceValues), row < rows},
      kSwiglu && args.groupsize, threadIdx.x % p.threads, p.threads);
}

template <DType kDType>
void launch(const Args& args, const DeviceInfo& device, Stream stream) {
  if (args.groupsize && !args.swiglu) {
    const int64_t threads = args.m * ceil_div(args.k, args.groupsize) * kGroupLanes;
    return cuda::launch_kernel(reinterpret_cast<void*>(per_group<kDType>), &args,
                               {ceil_div(threads, kUsualThreads), kUsualThreads}, device, stream);
  }
  // SwiGLU's pieces are float32, so a thread keeps one. But a multiprocessor must hold several long
  // rows, or it has nothing to do while one loads. Two pieces of a float32 x would spill.
  constexpr int kLongRowPieces = kDType == DType::kFloat32 ? 1 : 2;
  const bool has_long_rows = args.k >= 2048 && row_threads(args.m, args.k, 2, device) <
                                                   row_threads(args.m, args.k, 1, device);
  const int kept = !args.swiglu ? 2 : has_long_rows ? kLongRowPieces : 1;
  const unsigned threads = row_threads(args.m, args.k, kept, device);
  RowParams p{args, threads, std::max(kUsualThreads / threads / 2 * 2, 1u)};  // Whole warps.
  // A few rows take less time than finding out which are real.
  if (args.m * threads <= 512 * device.processors) p.args.real_rows = nullptr;
  const auto kernel = !args.swiglu ? per_row<kDType, false, 2>
                      : kept == 1  ? per_row<kDType, true, 1>
                                   : per_row<kDType, true, kLongRowPieces>;
  cuda::launch_kernel(reinterpret_cast<void*>(kernel), &p,
                      {ceil_div(args.m, p.rows), static_cast<int>(threads * p.rows)}, device,
                      stream);
}

}  // namespace

void run_on_gpu(const Args& args, const DeviceInfo& device, Stream stream) {
  if (args.dtype == DType::kFloat32) return launch<DType::kFloat32>(args, device, stream);
  if (args.dtype == DType::kFloat16) return launch<DType::kFloat16>(args, device, stream);
  launch<DType::kBFloat16>(args, device, stream);
}

}  // namespace paddle_tune::quantize_fp8
