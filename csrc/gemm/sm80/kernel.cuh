// The portable kernel, for Ampere and every later card: mma.sync and cp.async, on the same packed
// weights and with the same swapped operands as the Hopper kernel.
//
//                 along_n = 0    1   ...          A CTA takes one tile at a time. Each warp has all
//   along_k = 0      warp 0   warp 1    <- x      its tokens, some of its channels, and one span of
//             1      warp 2   warp 3    <- x      K in every stage.
//
// All threads fill a ring of three or four stages. One CTA barrier a stage says both that this
// stage has arrived and that the one before may be overwritten. At the end, warps that split K
// meet in shared memory, and CTAs that split it in the workspace (split_k.cu).
//
// One kernel holds the main loops of all formats for a type of x, so the rest is compiled once.
#pragma once

#include "gemm/scheduler/unrouted.cuh"
#include "gemm/sm80/loader.cuh"
#include "gemm/sm80/store.cuh"

namespace paddle_tune::gemm::mixed_input::sm80 {

template <DType kXType, int kTileTokens>
struct TileShape {
  static constexpr DType kX = kXType;
  static constexpr WarpTile kTile = WarpTile::of(kX, kTileTokens);
  static constexpr int kChannels = kTile.channels, kTokens = kTile.tokens, kSpan = kTile.span;
  static constexpr int kStrips = kChannels / kStripChannels, kChunks = kTokens / kChunkTokens;
  // One ldmatrix brings two steps of a chunk of x or, to hold fewer registers, one step of two.
  static constexpr int kChunksALoad = kStrips * kChunks >= 16 && kTile.x_element_bytes == 2 ? 2 : 1;
  using Sums = float[kStrips][kChunks][4];
};

// A lane's view of the stage that it multiplies.
template <class T, int kMatrices>
struct Stage {
  const Params& p;
  int tokens;  // The real ones.
  uint32_t x, weights;
  uint32_t scales, zero_points;  // Those of its two channels in the first strip and row.

  // Two B fragments, from this chunk and value k of the span on.
  __device__ void load_x(uint32_t (&b)[4], int chunk, int k) const {
    const int byte = k * T::kTile.x_element_bytes;
    cuda::load_matrices(b,
                        (x ^ byte % kBlockBytes) +
                            (byte / kBlockBytes * T::kTokens + chunk * kChunkTokens) * kBlockBytes);
  }

  // Four matrices of a strip, from value k of the span on.
  __device__ void load_weights(uint32_t (&words)[4], int strip, int k) const {
    using L = Loader<T, kMatrices>;
    cuda::load_matrices(words, weights + strip * L::kStripBytes + k * L::kBytesPerK);
  }

  // How many channels further on a strip's scales or zero points for value k of the span lie.
  __device__ int group_index(int strip, int k) const {
    return (k >> p.group_row_shift) * T::kChannels + strip * kStripChannels;
  }
};

// One warp's work on a tile.
template <class T>
class Warp {
 public:
  __device__ Warp(const Params& p, uint32_t shared, const Work& work, int part)
      : p_(p), shared_(shared), part_(part) {
    const bool is_masked = p.routing.layout == RowLayout::kMasked;
    place_.row = kept(work.token + (is_masked ? work.expert * p.routing.rows : 0));
    place_.tokens = kept<int>(work.tokens);
    place_.expert = kept(work.expert);
    find_place_in_cta();
    place_.channel = kept(work.channel * p.warps_n + place_.along_n * T::kChannels);
    prefetch_channel_terms();
  }

  // A Loop has kMatrices, kMayHaveZeroPoints and multiply(stage, sums), which adds one span.
  template <class Loop>
  __device__ void multiply() {
    const Loader<T, Loop::kMatrices> loader(p_, place_);
    const GroupLoader<T> scales(p_, p_.scales, place_), zero_points(p_, p_.zero_points, place_);
    const unsigned lane = cuda::lane_index();
    const int x = kept(place_.along_k * T::kTile.x_bytes() +
                       (T::kChunksALoad == 1 ? x_offset(lane % 8, lane / 8)
                                             : x_offset(lane / 16 * 8 + lane % 8, lane / 8 % 2)));
    const auto own = [&](const GroupArray& array) {
      return array.offset + place_.index * array.warp_bytes + lane_channel() * array.channel_bytes;
    };
    const int own_scales = kept(own(p_.scales));
    const int own_zero_points = kept(own(p_.zero_points));
    const int ahead = p_.stages - 1, stage_k = p_.warps_k * T::kSpan;
    const int count = kept(p_.stages_of_parts.count(part_));
    unsigned k = p_.stages_of_parts.first(part_) * stage_k + place_.along_k * T::kSpan;
    uint32_t stage = shared_;
#pragma unroll 1
    for (int i = -ahead; i < count; ++i) {
      ahead == 2 ? cuda::wait_for_async_copies<1>() : cuda::wait_for_async_copies<2>();
      __syncthreads();
      if (i + ahead < count) {
        scales.load(stage, k);
        if constexpr (Loop::kMayHaveZeroPoints) zero_points.load(stage, k);
        loader.load(stage, k);
        k += stage_k;
      }
      cuda::commit_async_copies();
      // The stage after the one just filled is the oldest.
      stage = stage == shared_ + ahead * p_.stage_bytes ? shared_ : stage + p_.stage_bytes;
      if (i < 0) continue;
      Loop::multiply(
          Stage<T, Loop::kMatrices>{p_, place_.tokens, stage + x, stage + loader.weights_in_stage(),
                                    stage + own_scales, stage + own_zero_points},
          sums_);
    }
  }

  __device__ void finish(float divisor) {
    find_place_in_cta();  // Again, so that the main loop has its registers.
    if (p_.warps_k > 1) add_other_warps();
    if (place_.along_k == 0) store(divisor);
  }

 private:
  __device__ void find_place_in_cta() {
    place_.index = cuda::warp_index();
    place_.along_n = place_.index & (p_.warps_n - 1);
    place_.along_k = place_.index >> (__ffs(p_.warps_n) - 1);
  }

  // The store would otherwise wait for device memory, which is long beside a decode step.
  __device__ void prefetch_channel_terms() const {
    const Output& out = p_.output;
    const int channel = place_.channel + cuda::lane_index() * (T::kChannels / cuda::kWarpSize);
    const auto prefetch = [&](const void* array, DType dtype) {
      if (!array || channel >= out.n) return;
      const int64_t byte =
          (int64_t{place_.expert} * out.n + channel) * (dtype == DType::kFloat32 ? 4 : 2);
      asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(array) + byte));
    };
#pragma unroll
    for (const ChannelVector& vector : out.vectors) prefetch(vector.data, vector.dtype);
  }

  // In the order of along_k, through the memory of the stages.
  __device__ void add_other_warps() {
    const auto sums_of = [&](int warp) {
      return shared_ + (warp - p_.warps_n) * T::kTile.sum_bytes() +
             cuda::lane_index() * kPieceBytes;
    };
    __syncthreads();
    if (place_.along_k > 0) {
      const uint32_t to = sums_of(place_.index);
#pragma unroll
      for (int i = 0; i < T::kStrips * T::kChunks; ++i) {
        cuda::store_shared(to + i * kWarpBytes,
                           cuda::chunk_of(sums_[i / T::kChunks][i % T::kChunks], 0));
      }
    }
    __syncthreads();
    if (place_.along_k > 0) return;
#pragma unroll 1
    for (int other = 1; other < p_.warps_k; ++other) {
      const uint32_t from = sums_of(other * p_.warps_n + place_.along_n);
#pragma unroll
      for (int i = 0; i < T::kStrips * T::kChunks; ++i) {
        const float4 v = cuda::load_shared_float4(from + i * kWarpBytes);
        add_scaled(sums_[i / T::kChunks][i % T::kChunks], {v.x, v.y, v.z, v.w}, {1, 1});
      }
    }
  }

  __device__ void store(float divisor) const {
    Output out = p_.output;
    if (p_.partial_sums) {
      float* const part = p_.partial_sums + int64_t{part_} * p_.routing.rows * out.n;
      out = {part, {}, nullptr, 1, out.n, DType::kFloat32};
    }
    out.factor *= divisor;
    // Each lane loads two channels' terms and two tokens' scales, so all take one trip to L2.
    const int lane = cuda::lane_index();
    float x_scales[2] = {1, 1};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = 2 * lane + i;
      if (out.x_scale && token < place_.tokens) x_scales[i] = out.x_scale[place_.row + token];
    }
    const ChannelPair loaded(out, place_.expert, min(place_.channel + 2 * lane, out.n - 2));
    ChannelPair channels[T::kStrips];
#pragma unroll
    for (int strip = 0; strip < T::kStrips; ++strip) {
      channels[strip] = loaded.of_lane((strip * kStripChannels + lane_channel()) / 2);
    }
    const int first_token = lane_token(), channels_left = out.n - place_.channel;
    const int64_t first =
        int64_t{place_.row + first_token} * out.n + place_.channel + lane_channel();
    with_elements(out, [&](auto* elements) {
#pragma unroll
      for (int i = 0; i < 2 * T::kChunks; ++i) {
        const int step = i / 2 * kChunkTokens + i % 2, token = first_token + step;
        const float x_scale = __shfl_sync(cuda::kAllLanes, x_scales[i % 2], token / 2);
        auto* const row = elements + first + int64_t{step} * out.n;
#pragma unroll
        for (int strip = 0; strip < T::kStrips; ++strip) {
          const float* const sums = sums_[strip][i / 2] + i % 2;
          channels[strip].store_if(token < place_.tokens && strip * kStripChannels < channels_left,
                                   row + strip * kStripChannels, out, {sums[0], sums[2]}, x_scale);
        }
      }
    });
  }

  const Params& p_;
  uint32_t shared_;
  int part_;
  WarpPlace place_;
  typename T::Sums sums_ = {};
};

// What the schedulers take a tile to be. Warp widens its channels by warps_n.
template <class T>
struct Scheduled : T {
  static constexpr int kTokenStep = T::kTokens;
  static constexpr bool kHasHalves = false, kSharesWeights = false;
};

// Loops::multiply(p, warp) calls warp.multiply with the format's loop, whose sums are too small by
// Loops::divisor(p). The grid has p.clusters CTAs
// for each part of K. With experts, further ones fill the rows that no tile writes.
template <class T, class Loops>
__global__ void __launch_bounds__(kMostWarps* cuda::kWarpSize, T::kTile.least_resident())
    mma_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(kBlockBytes) char shared[];
  const int part = kept(blockIdx.x / p.clusters);
  CtaPlace place{static_cast<int>(blockIdx.x) - part * p.clusters, 0, 0};
  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();
  if (part >= p.split_k) {
    const unsigned warps = p.warps_n * p.warps_k;
    return fill_unrouted_rows(p.routing, p.output.data, p.output.n,
                              (blockIdx.x - p.clusters) * warps + cuda::warp_index(),
                              (gridDim.x - p.clusters) * warps);
  }
#pragma unroll 1
  for (; place.cluster < p.most_tiles; place.cluster += p.clusters) {
    // A new scheduler for each tile, so that it holds no register during the main loop.
    Work work;
    with_scheduler<Scheduled<T>>(p, place, [&](auto scheduler) { work = scheduler.next(); });
    if (work.tokens < 0) return;
    Warp<T> warp(p, cuda::shared_address(shared), work, part);
    Loops::multiply(p, warp);
    warp.finish(Loops::template divisor<T::kX>(p));
  }
}

template <DType kX, class Loops>
const void* kernel_for(int tokens) {
  return reinterpret_cast<void*>(tokens == 8    ? mma_kernel<TileShape<kX, 8>, Loops>
                                 : tokens == 16 ? mma_kernel<TileShape<kX, 16>, Loops>
                                 : tokens == 32 ? mma_kernel<TileShape<kX, 32>, Loops>
                                                : mma_kernel<TileShape<kX, 64>, Loops>);
}

}  // namespace paddle_tune::gemm::mixed_input::sm80
