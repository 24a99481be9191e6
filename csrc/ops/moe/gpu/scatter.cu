// Sorting by counting: a choice's row is the number of choices that come before it, by expert and
// then by place. That needs no atomics, so the order is the same on every run.
//
// With few choices, the CTA that narrows a token counts for it too, a warp a choice, and further
// CTAs count each expert's end: one launch in all. With many, a CTA an expert sorts them first.
#include <algorithm>
#include <type_traits>

#include "cuda/launch.h"
#include "ops/moe/steps.h"
#include "ops/quantize_fp8/gpu/rows.cuh"

namespace paddle_tune::moe {
namespace {

using quantize_fp8::kMostRowThreads;
using quantize_fp8::kPieceValues;

constexpr int kCountingThreads = 256, kSortThreads = 1024;

// Every token's CTA would read all the ids.
__host__ __device__ bool has_few_choices(const Scatter& s) {
  return s.tokens <= 256 && s.tokens * s.top_k <= 1024;
}

// A choice's expert; `experts` itself if it has none.
template <class Id>
__device__ __forceinline__ int expert_of(const Scatter& s, int choice) {
  const Id id = static_cast<const Id*>(s.ids)[choice];
  using Unsigned = std::make_unsigned_t<Id>;
  return min(static_cast<Unsigned>(id), static_cast<Unsigned>(s.experts));
}

// Returns what it notes as the choice's row.
__device__ __forceinline__ int place(const Scatter& s, unsigned choice, int expert, int row) {
  if (expert < s.experts && s.sources) s.sources[row] = choice / s.top_k;
  return s.rows[choice] = expert < s.experts ? row : -1;
}

// By one warp: the choices that sort before one of this expert at this place.
template <class Id>
__device__ int count_before(const Scatter& s, int expert, int place) {
  int count = 0;
#pragma unroll 8
  for (int choice = cuda::lane_index(); choice < s.tokens * s.top_k; choice += cuda::kWarpSize) {
    count += expert_of<Id>(s, choice) < expert + (choice < place);
  }
  return __reduce_add_sync(cuda::kAllLanes, count);
}

// CTA `experts` marks the choices that have no expert.
template <class Id>
__global__ void __launch_bounds__(kSortThreads) sort_kernel(const __grid_constant__ Scatter s) {
  constexpr int kWarps = kSortThreads / cuda::kWarpSize;
  __shared__ int warp_lower[kWarps], warp_own[kWarps];
  const int expert = blockIdx.x, warp = cuda::warp_index(), lane = cuda::lane_index();
  const int choices = s.tokens * s.top_k,
            share = round_up(ceil_div(choices, kWarps), cuda::kWarpSize);
  const int begin = warp * share, end = min(choices, begin + share);
  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();
  int lower = 0, own = 0;
#pragma unroll 8
  for (int choice = begin + lane; choice < end; choice += cuda::kWarpSize) {
    const int other = expert_of<Id>(s, choice);
    lower += other < expert;
    own += other == expert;
  }
  lower = __reduce_add_sync(cuda::kAllLanes, lower);
  own = __reduce_add_sync(cuda::kAllLanes, own);
  if (lane == 0) warp_lower[warp] = lower, warp_own[warp] = own;
  __syncthreads();
  int row =
      __reduce_add_sync(cuda::kAllLanes, warp_lower[lane] + (lane < warp ? warp_own[lane] : 0));
  if (threadIdx.x == kSortThreads - 1 && expert < s.experts) s.ends[expert] = row + own;
  if (own == 0) return;
  constexpr int kBatch = 8;  // Loads in flight.
  for (int first = begin + lane; first - lane < end; first += kBatch * cuda::kWarpSize) {
    bool is_own[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int choice = first + i * cuda::kWarpSize;
      is_own[i] = (expert_of<Id>(s, min(choice, end - 1)) == expert) & (choice < end);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const unsigned lanes = __ballot_sync(cuda::kAllLanes, is_own[i]);
      if (is_own[i]) {
        place(s, first + i * cuda::kWarpSize, expert, row + __popc(lanes & ((1u << lane) - 1)));
      }
      row += __popc(lanes);
    }
  }
}

template <DType kDType, DType kOut>
struct Token {
  const Scatter& s;
  int* rows;  // Of its choices, in shared memory.
  int pieces;
  static constexpr bool is_real = true;

  // A piece that stays 16 bits wide is 16 bytes from each half of the row. Two that lay together
  // would be stored in half sectors, at half the speed.
  __device__ auto load(int at) const {
    if constexpr (kOut != kDType) {
      return quantize_fp8::Piece<kDType>::at(s.x, int64_t{blockIdx.x} * pieces + at);
    } else {
      const uint4* const from =
          static_cast<const uint4*>(s.x) + int64_t{blockIdx.x} * 2 * pieces + at;
      return quantize_fp8::Piece<kDType>{{from[0], from[pieces]}};
    }
  }

  __device__ void prepare() const {
    const int first = blockIdx.x * s.top_k;
    if (!has_few_choices(s)) {
      for (int j = threadIdx.x; j < s.top_k; j += blockDim.x) rows[j] = s.rows[first + j];
      return;
    }
    s.id_dtype == DType::kInt64 ? count_rows<int64_t>(first) : count_rows<int32_t>(first);
  }

  template <class Id>
  __device__ void count_rows(int first) const {
    for (int j = cuda::warp_index(); j < s.top_k; j += blockDim.x / cuda::kWarpSize) {
      const int expert = expert_of<Id>(s, first + j), row = count_before<Id>(s, expert, first + j);
      if (cuda::lane_index() == 0) rows[j] = place(s, first + j, expert, row);
    }
  }

  template <class Narrowed>
  __device__ void store(int at, const Narrowed& piece) const {
    const auto store_in = [&](int64_t row) {
      uint4* const to = static_cast<uint4*>(s.out) + row * Narrowed::kLoads * pieces + at;
#pragma unroll
      for (int i = 0; i < Narrowed::kLoads; ++i) to[i * pieces] = piece.bits[i];
    };
    if (s.sources) return store_in(blockIdx.x);
    for (int j = 0; j < s.top_k; ++j) {
      if (rows[j] >= 0) store_in(rows[j]);
    }
  }

  __device__ void store_scale(int index, float scale) const {
    const int64_t row_scales = s.groupsize ? ceil_div(pieces, quantize_fp8::kGroupLanes) : 1;
    if (s.sources && s.groupsize) {
      s.scales[blockIdx.x * row_scales + index] = scale;
      return;
    }
    for (int j = 0; j < s.top_k; ++j) {
      if (rows[j] >= 0) s.scales[rows[j] * row_scales + index] = scale;
    }
  }
};

template <DType kDType, DType kOut>
__global__ void __launch_bounds__(kMostRowThreads, 1)
    scatter_kernel(const __grid_constant__ Scatter s) {
  __shared__ int rows[kLargestTopK];
  if constexpr (!quantize_fp8::is_built_here(kOut)) __trap();
  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();
  if (blockIdx.x < s.tokens) {
    return quantize_fp8::quantize_row<kOut, 2>(
        Token<kDType, kOut>{s, rows, s.hidden / kPieceValues}, s.groupsize, threadIdx.x,
        blockDim.x);
  }
  const int expert = (blockIdx.x - s.tokens) * (blockDim.x / cuda::kWarpSize) + cuda::warp_index();
  if (expert >= s.experts) return;
  const int end = s.id_dtype == DType::kInt64 ? count_before<int64_t>(s, expert + 1, 0)
                                              : count_before<int32_t>(s, expert + 1, 0);
  if (cuda::lane_index() == 0) s.ends[expert] = end;
}

template <DType kDType>
auto kernel_for(const Scatter& s) {
  return s.out_dtype == kDType ? scatter_kernel<kDType, kDType>
                               : scatter_kernel<kDType, DType::kFloat8E4M3>;
}

}  // namespace

void run_on_gpu(const Scatter& s, const DeviceInfo& device, Stream stream) {
  const bool has_few = has_few_choices(s) && s.out;
  if (!has_few) {
    const auto sort = s.id_dtype == DType::kInt64 ? sort_kernel<int64_t> : sort_kernel<int32_t>;
    cuda::launch_kernel(reinterpret_cast<void*>(sort), &s, {s.experts + 1, kSortThreads}, device,
                        stream);
  }
  if (!s.out) return;
  const int threads =
      std::max(round_up(quantize_fp8::row_threads(s.tokens, s.hidden, 2, device), cuda::kWarpSize),
               has_few ? kCountingThreads : 0);
  const int counting_ctas = has_few ? ceil_div(s.experts, threads / cuda::kWarpSize) : 0;
  const auto kernel =
      s.dtype == DType::kFloat16 ? kernel_for<DType::kFloat16>(s) : kernel_for<DType::kBFloat16>(s);
  cuda::launch_kernel(reinterpret_cast<void*>(kernel), &s, {s.tokens + counting_ctas, threads},
                      device, stream);
}

}  // namespace paddle_tune::moe
