// A warpgroup's way out: boxes of 16-bit results go through staging buffers to TMA, which clips
// them at the edges of the output. All blocks write at once, faster than L2 takes it, so the more
// of a tile is staged, the sooner its warpgroup multiplies again.
#pragma once

#include "cuda/hopper.cuh"
#include "cuda/wgmma.cuh"

namespace paddle_tune::cuda {

// A box has kRows rows of 64 or 32 values, swizzled as TMA expects. A tile has up to kBoxes.
template <int kRows, int kBoxes, int kBuffers, int kColumns = 64>
class BoxStore {
 public:
  static_assert(kBuffers >= 2 || kBuffers == kBoxes);

  // Each warpgroup has its own buffers, from `buffers` on, and its own named barrier.
  __device__ BoxStore(uint32_t buffers, int warpgroup, int barrier_id)
      : buffers_(buffers + warpgroup * kBuffers * kBoxBytes), barrier_id_(barrier_id) {}

  // By the whole warpgroup, before a tile's first box.
  __device__ void begin() const {
    finish();
    named_barrier(barrier_id_, kWarpgroupSize);
  }

  __device__ uint32_t address(int box, int row, int byte) const {
    return buffer(box) + row * kRowBytes + (byte ^ (row % 8 * kRowBytes / kSwizzleBytes * 16));
  }

  // By the whole warpgroup, once it has filled the box; place_of(box) gives a box's coordinates.
  // Each fence and barrier costs about 200 clocks, so a tile that is staged whole leaves at once.
  template <int kTileBoxes = kBoxes, class Place>
  __device__ void send(int box, const CUtensorMap& map, Place place_of,
                       Eviction eviction = Eviction::kNormal) const {
    constexpr bool kWhole = kBuffers >= kTileBoxes;
    if (kWhole && box + 1 < kTileBoxes) return;
    expose_stores_to_tma();
    if constexpr (!kWhole) {
      // The next box's buffer is then free, and the barrier tells everyone.
      if (box + 1 >= kBuffers && box + 1 < kTileBoxes && leads())
        wait_for_box_reads<kBuffers - 2>();
    }
    named_barrier(barrier_id_, kWarpgroupSize);
    if (leads()) {
#pragma unroll
      for (int i = kWhole ? 0 : box; i <= box; ++i)
        store_box(map, place_of(i), buffer(i), eviction);
    }
  }

  // Before the block exits.
  __device__ void finish() const {
    if (leads()) wait_for_box_reads<0>();
  }

 private:
  static constexpr int kRowBytes = 2 * kColumns, kBoxBytes = kRows * kRowBytes;

  __device__ static bool leads() { return threadIdx.x % kWarpgroupSize == 0; }
  __device__ uint32_t buffer(int box) const { return buffers_ + box % kBuffers * kBoxBytes; }

  uint32_t buffers_;
  int barrier_id_;
};

}  // namespace paddle_tune::cuda
