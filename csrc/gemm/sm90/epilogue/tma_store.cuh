// A warpgroup's TMA store: boxes of 16-bit results go through staging buffers to TMA, which clips
// them at the edges of the output. All CTAs write at once, faster than L2 takes it, so the more of
// a tile is staged, the sooner its warpgroup multiplies again.
#pragma once

#include "cuda/hopper.cuh"
#include "cuda/wgmma.cuh"
#include "gemm/fragment.cuh"

namespace paddle_tune::gemm {

// A box has rows of 64 or 32 values, swizzled as TMA expects.
template <int kColumns = 64>
__device__ __forceinline__ uint32_t address_in_box(uint32_t box, int row, int byte) {
  constexpr int kRowBytes = 2 * kColumns;
  return box + row * kRowBytes + (byte ^ (row % 8 * kRowBytes / cuda::kSwizzleBytes * 16));
}

// Stages a swapped tile with adjacent channels in a box of 64 of them, a chunk at a time.
class SwappedStaging {
 public:
  __device__ SwappedStaging(uint32_t box, int channel)
      : first_(address_in_box(box, lane_token(), channel % cuda::kWgmmaRows * 2)),
        second_(address_in_box(box, lane_token() + 1, channel % cuda::kWgmmaRows * 2)) {}

  __device__ void stage(int chunk, float4 values, DType dtype) const {
    const int offset = chunk * kChunkTokens * cuda::kSwizzleBytes;
    cuda::store_shared(first_ + offset, cuda::pack_pair(values.x, values.z, dtype));
    cuda::store_shared(second_ + offset, cuda::pack_pair(values.y, values.w, dtype));
  }

 private:
  uint32_t first_, second_;
};

// Stages a warp's 16 tokens of a tile that is not swapped.
template <int kColumns>
__device__ __forceinline__ void stage_unswapped(uint32_t box, int warp, const float* values,
                                                DType dtype) {
  const int lane = cuda::lane_index(), row = warp % cuda::kWarpgroupWarps * 16 + lane % 16;
#pragma unroll
  for (int part = 0; part < kColumns / 16; ++part, values += 8) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = cuda::pack_pair(values[2 * i], values[2 * i + 1], dtype);
    cuda::store_matrices(address_in_box<kColumns>(box, row, 32 * part + lane / 16 * 16), pairs);
  }
}

// A tile has up to kBoxes boxes of kRows rows.
template <int kRows, int kBoxes, int kBuffers, int kColumns = 64>
class TmaStore {
 public:
  static_assert(kBuffers >= 2 || kBuffers == kBoxes);

  // Each warpgroup has its own buffers, from `buffers` on, and its own named barrier.
  __device__ TmaStore(uint32_t buffers, int warpgroup, int barrier_id)
      : buffers_(buffers + warpgroup * kBuffers * kBoxBytes), barrier_id_(barrier_id) {}

  // By the whole warpgroup, before a tile's first box.
  __device__ void begin() const {
    finish();
    cuda::named_barrier(barrier_id_, cuda::kWarpgroupSize);
  }

  __device__ uint32_t buffer(int box) const { return buffers_ + box % kBuffers * kBoxBytes; }

  // By the whole warpgroup, once it has filled the box; place_of(box) gives a box's coordinates.
  // Each fence and barrier costs about 200 clocks, so a tile that is staged whole leaves at once.
  template <int kTileBoxes = kBoxes, class Place>
  __device__ void send(int box, const CUtensorMap& map, Place place_of,
                       cuda::Eviction eviction = cuda::Eviction::kNormal) const {
    constexpr bool kWhole = kBuffers >= kTileBoxes;
    if (kWhole && box + 1 < kTileBoxes) return;
    cuda::expose_stores_to_tma();
    if constexpr (!kWhole) {
      // The next box's buffer is then free, and the barrier tells everyone.
      if (box + 1 >= kBuffers && box + 1 < kTileBoxes && leads())
        cuda::wait_for_box_reads<kBuffers - 2>();
    }
    cuda::named_barrier(barrier_id_, cuda::kWarpgroupSize);
    if (leads()) {
#pragma unroll
      for (int i = kWhole ? 0 : box; i <= box; ++i)
        cuda::store_box(map, place_of(i), buffer(i), eviction);
    }
  }

  // Before the CTA exits.
  __device__ void finish() const {
    if (leads()) cuda::wait_for_box_reads<0>();
  }

 private:
  static constexpr int kBoxBytes = kRows * kColumns * 2;

  __device__ static bool leads() { return threadIdx.x % cuda::kWarpgroupSize == 0; }

  uint32_t buffers_;
  int barrier_id_;
};

}  // namespace paddle_tune::gemm
