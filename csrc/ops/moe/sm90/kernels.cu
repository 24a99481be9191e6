// Each warp finds the segments in the ids for itself: an expert's choices, in their order, are cut
// into segments of `most_rows`.
#include "ops/moe/gpu/router_weight.cuh"
#include "ops/moe/sm90/segments.cuh"

namespace paddle_tune::moe::few_tokens {
namespace {

// There are CTAs for every choice, of which those work whose choice leads a segment.
template <class T>
__global__ void __launch_bounds__(kMostGateUpWarps* cuda::kWarpSize, 3)
    gate_up(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) char shared[];
  const unsigned width = p.n / 2u, strips = width / kStripChannels;
  const int leader = small_quotient(blockIdx.x, strips), strip = blockIdx.x - leader * strips;
  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();
  Choices choices{Choices::expert_of(p, cuda::lane_index()), 0, 1u << leader};
  const int expert = choices.expert_at(leader);
  choices.same = __ballot_sync(cuda::kAllLanes, choices.expert == expert);
  if (expert == p.experts || choices.row(p, leader) > 0) return;
  SegmentProducts<T> products(p, shared, choices, strip);
  products.run();

  // A warp takes a row: its first lanes the gates, and the others the ups.
  const int row = cuda::warp_index(), lane = cuda::lane_index();
  const int choice = choices.member(p, leader, row);
  if (choice < 0) return;
  float gate = products.value(0, expert, lane / kStripChannels, row, choice, lane % kStripChannels);
  // As the grouped GEMM stores it, so that the activations round to the same e4m3 values.
  if (T::kIsFp8) gate = __bfloat162float(__float2bfloat16(gate));
  const float up = __shfl_down_sync(cuda::kAllLanes, gate, kStripChannels);
  if (lane >= kStripChannels) return;
  const float value = p.activation(gate, up);
  const int64_t index = int64_t{choice} * width + strip * kStripChannels + lane;
  if constexpr (T::kIsFp8 || T::kIsNarrowed) {
    static_cast<float*>(p.out)[index] = value;
  } else {
    static_cast<__nv_bfloat16*>(p.out)[index] = __float2bfloat16(value);
  }
}

template <class T>
__global__ void __launch_bounds__(kMostDownWarps* cuda::kWarpSize, 2)
    down(const __grid_constant__ Params p) {
  extern __shared__ __align__(128) char shared[];
  // All but x was written before gate_up, which lets this kernel start only after its own wait.
  const int lane = cuda::lane_index();
  const bool has_weight = threadIdx.x < p.choices;
  const float weight = has_weight ? router_weight(p.weights, p.weight_dtype, lane) : 0;
  Choices choices{Choices::expert_of(p, lane)};
  float* const weights = reinterpret_cast<float*>(shared + p.weights_offset);
  if (has_weight) weights[lane] = weight;
  choices.same = __match_any_sync(cuda::kAllLanes, choices.expert);
  choices.leaders =
      __ballot_sync(cuda::kAllLanes, choices.expert < p.experts && choices.row(p, lane) == 0);
  SegmentProducts<T> products(p, shared, choices, blockIdx.x);
  products.run();

  // From the lane's index anew, which leaves run() a register.
  const int row = choices.row(p, cuda::lane_index());
  const int leader = 31 - __clz(choices.same & choices.leaders & (~0u >> (31 - lane)));
  const int segment = __popc(choices.leaders & ((1u << (leader & 31)) - 1));
  const int own = lane % kStripChannels;
  float* const shares = reinterpret_cast<float*>(shared);  // [choices][16], over the rings
#pragma unroll 1
  for (int at = threadIdx.x; at - lane < p.choices * kStripChannels; at += blockDim.x) {
    const int choice = at / kStripChannels;
    const auto its = [&](auto value) { return __shfl_sync(cuda::kAllLanes, value, choice); };
    const int expert = its(choices.expert), its_segment = its(segment), its_row = its(row);
    shares[at] = expert < p.experts ? weights[choice] * products.value(its_segment, expert, 0,
                                                                       its_row, choice, own)
                                    : 0;
  }
  __syncthreads();
#pragma unroll 1
  for (int token = threadIdx.x / kStripChannels; token * p.top_k < p.choices;
       token += blockDim.x / kStripChannels) {
    float sum = 0;
#pragma unroll 4
    for (int j = 0; j < p.top_k; ++j) sum += shares[(token * p.top_k + j) * kStripChannels + own];
    const int64_t index = int64_t{token} * p.n + blockIdx.x * kStripChannels + own;
    if (p.out_dtype == DType::kFloat32) {
      static_cast<float*>(p.out)[index] = sum;
    } else {
      static_cast<uint16_t*>(p.out)[index] = cuda::pack_pair(sum, 0, p.out_dtype);
    }
  }
}

template <DType kX>
Kernels kernels_of() {
  return {reinterpret_cast<void*>(gate_up<StripTile<kX, true>>),
          reinterpret_cast<void*>(down<StripTile<kX, false>>)};
}

}  // namespace

Kernels kernels_for(DType dtype) {
  if (dtype == DType::kFloat8E4M3) return kernels_of<DType::kFloat8E4M3>();
  return dtype == DType::kFloat16 ? kernels_of<DType::kFloat16>() : kernels_of<DType::kBFloat16>();
}

}  // namespace paddle_tune::moe::few_tokens
