// The portable fp8 x int4 kernel, for Ada and every later card: mma.sync and cp.async, on the same
// packed weights and with the same swapped operands as the Hopper kernel.
//
// A CTA takes one tile at a time. Its warps_n x warps_m x warps_k warps each take 32 channels,
// warp_tokens tokens and 128 values of K of every stage. All threads fill a ring of three stages,
// with one CTA barrier a stage; warps that split K meet in shared memory at the end.
//
// Ada's fp8 mma truncates its sums, which Hopper's stand-in for it does not show. So sums are
// promoted to float32 every 128 values of K, or every group if that is shorter.
#include <utility>

#include "gemm/epilogue/direct_store.cuh"
#include "gemm/epilogue/transform.cuh"
#include "gemm/formats/int4_decode.cuh"
#include "gemm/scheduler/experts.cuh"
#include "gemm/sm89/tiles.h"

namespace paddle_tune::gemm::mixed_input {
namespace {

constexpr int kStrips = kMmaWarpChannels / kAtomSize;
constexpr int kSteps = 4;  // Of 32, in a span.

__device__ __forceinline__ void mma(float (&d)[4], const uint32_t (&a)[4], const uint32_t* b) {
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Later cards widen fp8 for mma. nvcc 12 would do that for many products at once, and spill.
__device__ __forceinline__ void keep_products_apart() {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ < 13
  __syncwarp();
#endif
}

// Per channel is the instance for groups of 128, with no group scales.
template <int kIndex, int kGroupsize>
class MmaCta {
 public:
  static constexpr MmaTile kTile = kMmaTiles[kIndex];
  static constexpr int kThreads = kTile.threads(), kTokenStep = kTile.tokens();
  static constexpr bool kHasHalves = false;
  static constexpr int kChannels = kTile.channels(), kTokens = kTile.tokens();

  __device__ MmaCta(const MmaParams& p, uint32_t shared, const Work& work)
      : p_(p), shared_(shared) {
    const int warp = cuda::warp_index();
    token_ = work.token;
    end_token_ = work.token + work.tokens;
    expert_ = work.expert;
    channel_ = work.channel;
    warp_channel_ = warp % kWarpsN * kMmaWarpChannels;
    warp_token_ = warp / kWarpsN % kWarpsM * kChunks * kChunkTokens;
    warp_k_ = warp / (kWarpsN * kWarpsM);
  }

  __device__ void run() {
    const int stages = ceil_div(p_.k, kStageK);
#pragma unroll 1
    for (int i = 1 - kMmaStages; i < stages; ++i) {
      cuda::wait_for_async_copies<kMmaStages - 2>();
      __syncthreads();
      if (i + kMmaStages - 1 < stages) load(i + kMmaStages - 1);
      cuda::commit_async_copies();
      if (i >= 0) multiply(stage(i));
    }
    if constexpr (kWarpsK > 1) add_parts_of_k();
    if (warp_k_ == 0) store();
  }

 private:
  static constexpr int kWarpsN = kTile.warps_n, kWarpsM = kTile.warps_m, kWarpsK = kTile.warps_k;
  static constexpr int kStageK = kTile.stage_k(), kChunks = kTile.warp_tokens / kChunkTokens;
  static constexpr int kWeights = kTile.x_bytes(), kScales = kWeights + kTile.weight_bytes();
  static constexpr int kZeros = kScales + kTile.scale_bytes(kGroupsize);
  static constexpr int kStripBytes = kStageK / kAtomSize * kAtomBytes;
  static constexpr int kGroupSteps = kGroupsize / 32;

  __device__ uint32_t stage(int index) const {
    return shared_ + index % kMmaStages * p_.stage_bytes;
  }

  // Swizzled, so that the eight rows of an ldmatrix fall in different banks.
  __device__ static int x_offset(int token, int k) {
    return token * kStageK + (k ^ token % 8 * 16);
  }

  // Copies kRows rows of `row_bytes`, zeros past the edges of the source.
  template <int kRows, class Offset>
  __device__ static void copy_rows(uint32_t to, int row_bytes, const char* source, int64_t pitch,
                                   int64_t rows, int64_t first_row, int64_t first_byte,
                                   Offset offset) {
#pragma unroll 2
    for (unsigned at = 16 * threadIdx.x; at < kRows * row_bytes; at += 16 * kThreads) {
      const int row = at / row_bytes, byte = at % row_bytes;
      const bool inside = first_row + row < rows && first_byte + byte < pitch;
      cuda::copy_async<16>(to + offset(row, byte),
                           inside ? source + (first_row + row) * pitch + first_byte + byte : source,
                           inside);
    }
  }

  template <int kElementBytes>
  __device__ void copy_groups(uint32_t to, const char* source, int k) const {
    constexpr int kRowBytes = kChannels * kElementBytes;
    copy_rows<kStageK / kGroupsize>(
        to, kRowBytes, source + int64_t{expert_} * p_.scale_groups * p_.output.n * kElementBytes,
        int64_t{p_.output.n} * kElementBytes, p_.scale_groups, k / kGroupsize,
        int64_t{channel_} * kElementBytes,
        [](int row, int byte) { return row * kRowBytes + byte; });
  }

  __device__ void load(int index) const {
    const uint32_t to = stage(index);
    const int k = index * kStageK;
    copy_rows<kChannels / kAtomSize>(
        to + kWeights, kStripBytes, p_.weight + int64_t{expert_} * (p_.output.n / 2) * p_.k,
        int64_t{p_.k} * 8, p_.output.n / kAtomSize, channel_ / kAtomSize, int64_t{k} * 8,
        [](int row, int byte) { return row * kStripBytes + byte; });
    copy_rows<kTokens>(to, kStageK, p_.x, p_.k, end_token_, token_, k, x_offset);
    const auto copy = [&](int offset, const char* source) {
      if (!source) return;
      if (p_.output.scale_dtype == DType::kFloat32) return copy_groups<4>(to + offset, source, k);
      copy_groups<2>(to + offset, source, k);
    };
    copy(kScales, p_.group_scales);
    copy(kZeros, p_.zero_points);
  }

  __device__ float2 group_pair(uint32_t array, int step, int strip) const {
    const int group = (warp_k_ * kSteps + step) / kGroupSteps;
    const int channel = warp_channel_ + strip * kAtomSize + lane_channel();
    return cuda::load_shared_pair(array, group * kChannels + channel, p_.output.scale_dtype);
  }

  // Adds, for the group that begins at `first_step`, factors times the product of a and x.
  __device__ void add_group(uint32_t stage, int first_step,
                            const uint32_t (&a)[kStrips][kGroupSteps][4],
                            const float2 (&factors)[kStrips]) {
    const int lane = cuda::lane_index();
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      keep_products_apart();
      uint32_t x[ceil_div(kGroupSteps, 2)][4];
#pragma unroll
      for (int i = 0; i < ceil_div(kGroupSteps, 2); ++i) {
        const int k = warp_k_ * kMmaSpan + (first_step / 2 + i) * kUnitK + lane / 8 * 16;
        cuda::load_matrices(x[i],
                            stage + x_offset(warp_token_ + chunk * kChunkTokens + lane % 8, k));
      }
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        keep_products_apart();
        float sums[4] = {};
#pragma unroll
        for (int i = 0; i < kGroupSteps; ++i) {
          mma(sums, a[strip][i], x[i / 2] + (first_step + i) % 2 * 2);
        }
        add_scaled(totals_[strip][chunk], sums, factors[strip]);
      }
    }
  }

  __device__ void multiply(uint32_t stage) {
    const uint32_t weights = stage + kWeights + warp_channel_ / kAtomSize * kStripBytes +
                             warp_k_ * 2 * kUnitBytes + cuda::lane_index() * 16;
    uint32_t words[kStrips][2][4], a[kStrips][kGroupSteps][4];
    float2 factors[kStrips];
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      cuda::load_matrices(words[i / 2][i % 2], weights + i / 2 * kStripBytes + i % 2 * kUnitBytes);
    }
#pragma unroll
    for (int first = 0; first < kSteps; first += kGroupSteps) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
#pragma unroll
        for (int step = first; step < first + kGroupSteps; ++step) {
          const uint32_t* pair = words[strip][step / 2] + step % 2 * 2;
          decode_step(pair[0], pair[1], a[strip][step - first]);
        }
        factors[strip] = p_.group_scales ? group_pair(stage + kScales, first, strip) : float2{1, 1};
      }
      add_group(stage, first, a, factors);
    }
    if (!p_.zero_points) return;
    keep_products_apart();

    // Zero points are the scales of a second product, with weights of one.
#pragma unroll
    for (int i = 0; i < kStrips * kGroupSteps * 4; ++i) {
      a[i / 4 / kGroupSteps][i / 4 % kGroupSteps][i % 4] = kFourOnes;
    }
#pragma unroll
    for (int first = 0; first < kSteps; first += kGroupSteps) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        factors[strip] = in_decoded_units(group_pair(stage + kZeros, first, strip));
      }
      add_group(stage, first, a, factors);
    }
  }

  __device__ void add_parts_of_k() {
    constexpr int kPartThreads = kThreads / kWarpsK;
    const auto address = [&](int i, int thread) { return shared_ + (i * kThreads + thread) * 16; };
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kStrips * kChunks; ++i) {
      cuda::store_shared(address(i, threadIdx.x),
                         cuda::chunk_of(totals_[i / kChunks][i % kChunks], 0));
    }
    __syncthreads();
    if (warp_k_ > 0) return;
#pragma unroll
    for (int i = 0; i < kStrips * kChunks; ++i) {
#pragma unroll
      for (int part = 1; part < kWarpsK; ++part) {
        const float4 v = cuda::load_shared_float4(address(i, part * kPartThreads + threadIdx.x));
        add_scaled(totals_[i / kChunks][i % kChunks], {v.x, v.y, v.z, v.w}, {1, 1});
      }
    }
  }

  __device__ void store() const {
    const Output& out = p_.output;
    const int row = token_ + warp_token_, last_row = end_token_ - 1;
    const OutputTile tile(out.data, out.n, out.dtype, row, last_row + 1 - row,
                          channel_ + warp_channel_);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const int channel = channel_ + warp_channel_ + strip * kStripChannels + lane_channel();
      if (channel >= out.n) return;
      const int64_t index = int64_t{expert_} * out.n + channel;
      float2 scale = {1, 1}, bias = {0, 0};
      if (out.channel_scale)
        scale = cuda::load_global_pair(out.channel_scale, index, out.scale_dtype);
      if (out.bias) bias = cuda::load_global_pair(out.bias, index, out.bias_dtype);
      const ScaleAndBias scale_and_bias{{scale.x * out.factor, scale.y * out.factor}, bias};
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const int token = row + chunk * kChunkTokens + lane_token();
        float4 sums = cuda::chunk_of(totals_[strip][chunk], 0);
        if (out.x_scale) {
          sums = scale_tokens(
              sums, {out.x_scale[min(token, last_row)], out.x_scale[min(token + 1, last_row)]});
        }
        AdjacentChannels::store_chunk(tile, strip, chunk, scale_and_bias(sums));
      }
    }
  }

  const MmaParams& p_;
  uint32_t shared_;
  int token_, end_token_, channel_, expert_;
  int warp_channel_, warp_token_, warp_k_;
  float totals_[kStrips][kChunks][4] = {};
};

template <class Cta>
__global__ void __launch_bounds__(Cta::kThreads, 1)
    mma_kernel(const __grid_constant__ MmaParams p) {
  extern __shared__ __align__(128) char shared[];
  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();
#pragma unroll 1
  for (CtaPlace place{static_cast<int>(blockIdx.x), 0, 0};; place.cluster += p.clusters) {
    // A new scheduler for each tile, so that it holds no register during the main loop.
    Work work;
    with_scheduler<Cta>(p, place, [&](auto scheduler) { work = scheduler.next(); });
    if (work.tokens < 0) return;
    if (p.routing.layout == RowLayout::kMasked) work.token += work.expert * p.routing.rows;
    Cta(p, cuda::shared_address(shared), work).run();
  }
}

template <int kGroupsize, int... kIndices>
const void* instance(int tile, std::integer_sequence<int, kIndices...>) {
  const void* const instances[] = {
      reinterpret_cast<void*>(mma_kernel<MmaCta<kIndices, kGroupsize>>)...};
  return instances[tile];
}

}  // namespace

const void* mma_kernel_for(int tile, int groupsize) {
  constexpr std::make_integer_sequence<int, kMmaTileCount> kAll;
  if (groupsize == 32) return instance<32>(tile, kAll);
  return groupsize == 64 ? instance<64>(tile, kAll) : instance<128>(tile, kAll);
}

}  // namespace paddle_tune::gemm::mixed_input
