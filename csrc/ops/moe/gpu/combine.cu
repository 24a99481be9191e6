// A thread adds up 16 bytes of each of a token's rows, kChoices rows at a time. Where a token has
// few choices, it takes several such pieces, to have as many loads in flight.
#include "core/integer.h"
#include "cuda/launch.h"
#include "ops/moe/gpu/router_weight.cuh"
#include "ops/moe/steps.h"

namespace paddle_tune::moe {
namespace {

constexpr int kThreads = 128;
constexpr int kPieceValues = 8;

struct Params : Combine {
  unsigned token_ctas;
};

__device__ __forceinline__ float weight_of(const Combine& c, int choice) {
  return c.weights ? router_weight(c.weights, c.weight_dtype, choice) : 1;
}

// Adds each choice's share of its expert's bias. `experts` is -1 where it has none.
template <int kPieces>
__device__ __forceinline__ void add_biases(const Combine& c, const int* experts, int token,
                                           int first_piece,
                                           float2 (&sums)[kPieces][kPieceValues / 2]) {
#pragma unroll 1
  for (int j = 0; j < c.top_k; ++j) {
    if (experts[j] < 0) continue;
    const float weight = weight_of(c, token * c.top_k + j);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const int column = (first_piece + i * kThreads) * kPieceValues;
      if (column >= c.hidden) break;
#pragma unroll
      for (int pair = 0; pair < kPieceValues / 2; ++pair) {
        const float2 bias = cuda::load_global_pair(
            c.pending.bias, int64_t{experts[j]} * c.hidden + column + 2 * pair,
            c.pending.bias_dtype);
        float2& sum = sums[i][pair];
        sum = {fmaf(weight, bias.x, sum.x), fmaf(weight, bias.y, sum.y)};
      }
    }
  }
}

// kIsPlain is for bfloat16 values with no pending bias, and a 16-bit output.
template <int kChoices, int kPieces, bool kIsPlain>
__global__ void __launch_bounds__(kThreads) combine_kernel(const __grid_constant__ Params c) {
  __shared__ int rows[kLargestTopK], experts[kLargestTopK];
  __shared__ float weights[kLargestTopK];
  const int token = blockIdx.x / c.token_ctas, pieces = c.hidden / kPieceValues;
  const int first_piece = blockIdx.x % c.token_ctas * kPieces * kThreads + threadIdx.x;
  // These were written before the GEMM that may still be running began.
  if (const int j = threadIdx.x; j < kLargestTopK) {
    const int choice = token * c.top_k + min(j, c.top_k - 1);
    const int row = c.rows ? cuda::load_past_l1(c.rows + choice) : choice;
    float weight = weight_of(c, choice);
    if (!kIsPlain && c.pending.row_scales && row >= 0) {
      weight *= __ldcg(c.pending.row_scales + row) * c.pending.factor;
      experts[j] = __ldcg(c.ids + int64_t{choice} * c.id_stride);
    }
    rows[j] = j < c.top_k ? row : -1;
    weights[j] = rows[j] >= 0 ? weight : 0;
  }
  __syncthreads();
  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();

  float2 sums[kPieces][kPieceValues / 2] = {};
  for (int first = 0; first < c.top_k; first += kChoices) {
    uint4 bits[kChoices][kPieces] = {};
    float4 scales[kChoices][2];
    static_assert(kIsPlain || kPieces == 1);
#pragma unroll
    for (int i = 0; i < kChoices * kPieces; ++i) {
      const int row = rows[first + i / kPieces], piece = first_piece + i % kPieces * kThreads;
      if (row >= 0 && piece < pieces) {
        bits[i / kPieces][i % kPieces] =
            __ldcs(static_cast<const uint4*>(c.values) + int64_t{row} * pieces + piece);
      }
      if constexpr (!kIsPlain) {
        scales[i][0] = scales[i][1] = {1, 1, 1, 1};
        if (c.pending.channel_scales && row >= 0 && piece < pieces) {
          const auto* const own = reinterpret_cast<const float4*>(c.pending.channel_scales) +
                                  2 * (int64_t{experts[first + i]} * pieces + piece);
          scales[i][0] = own[0], scales[i][1] = own[1];
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kChoices * kPieces; ++i) {
      const float weight = weights[first + i / kPieces];
      const auto* words = reinterpret_cast<const uint32_t*>(&bits[i / kPieces][i % kPieces]);
#pragma unroll
      for (int pair = 0; pair < kPieceValues / 2; ++pair) {
        float2 values = cuda::unpack_pair(words[pair], kIsPlain ? DType::kBFloat16 : c.value_dtype);
        if constexpr (!kIsPlain) {
          const float2 scale = reinterpret_cast<const float2*>(scales[i])[pair];
          values = {values.x * scale.x, values.y * scale.y};
        }
        float2& sum = sums[i % kPieces][pair];
        sum = {fmaf(weight, values.x, sum.x), fmaf(weight, values.y, sum.y)};
      }
    }
  }
  if (!kIsPlain && c.pending.bias) {
    __syncthreads();
    if (const int j = threadIdx.x; j < c.top_k) {
      experts[j] = rows[j] >= 0 && c.routing.is_real(rows[j]) ? c.routing.expert_of(rows[j]) : -1;
    }
    __syncthreads();
    add_biases(c, experts, token, first_piece, sums);
  }
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    const int piece = first_piece + i * kThreads;
    const auto word = [&](int pair) {
      return cuda::pack_pair(sums[i][pair].x, sums[i][pair].y, c.dtype);
    };
    const int64_t index = int64_t{token} * pieces + piece;
    if (piece >= pieces) return;
    if (!kIsPlain && c.dtype == DType::kFloat32) {
      float4* const out = static_cast<float4*>(c.out) + 2 * index;
      out[0] = {sums[i][0].x, sums[i][0].y, sums[i][1].x, sums[i][1].y};
      out[1] = {sums[i][2].x, sums[i][2].y, sums[i][3].x, sums[i][3].y};
    } else {
      static_cast<uint4*>(c.out)[index] = {word(0), word(1), word(2), word(3)};
    }
  }
}

}  // namespace

void run_on_gpu(const Combine& combine, const DeviceInfo& device, Stream stream) {
  const bool is_plain = combine.value_dtype == DType::kBFloat16 && !combine.pending.bias &&
                        combine.dtype != DType::kFloat32;
  const bool has_few = is_plain && combine.top_k <= 2;
  const int cta_values = (has_few ? 4 : 1) * kThreads * kPieceValues;
  const Params p{combine, static_cast<unsigned>(ceil_div(combine.hidden, cta_values))};
  const auto kernel = has_few    ? combine_kernel<1, 4, true>
                      : is_plain ? combine_kernel<8, 1, true>
                                 : combine_kernel<4, 1, false>;
  cuda::launch_kernel(reinterpret_cast<void*>(kernel), &p,
                      {int64_t{combine.tokens} * p.token_ctas, kThreads}, device, stream);
}

}  // namespace paddle_tune::moe
