// A warpgroup's way out: boxes of 16-bit results go through staging buffers to TMA, which clips
// them at the edges of the output. All blocks write at once, faster than L2 takes it, so the more
// of a tile is staged, the sooner its warpgroup multiplies again.
#pragma once

#include "cuda/hopper.cuh"
#include "cuda/wgmma.cuh"

namespace paddle_tune::cuda {

// A box has kRows rows of 64 values, swizzled as TMA expects. A tile has kBoxes of them.
template <int kRows, int kBoxes, int kBuffers>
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
    return buffer(box) + row * kSwizzleBytes + (byte ^ (row % 8 * 16));
  }

  // By the whole warpgroup, once it has filled the box.
  __device__ void send(int box, const CUtensorMap& map, Coordinates at) const {
    expose_stores_to_tma();
    if constexpr (kBuffers < kBoxes) {
      // The next box's buffer is then free, and the barrier tells everyone.
      if (box + 1 >= kBuffers && box + 1 < kBoxes && leads()) wait_for_box_reads<kBuffers - 2>();
    }
    named_barrier(barrier_id_, kWarpgroupSize);
    if (leads()) store_box(map, at, buffer(box));
  }

  // Before the block exits.
  __device__ void finish() const {
    if (leads()) wait_for_box_reads<0>();
  }

 private:
  static constexpr int kBoxBytes = kRows * kSwizzleBytes;

  __device__ static bool leads() { return threadIdx.x % kWarpgroupSize == 0; }
  __device__ uint32_t buffer(int box) const { return buffers_ + box % kBuffers * kBoxBytes; }

  uint32_t buffers_;
  int barrier_id_;
};

}  // namespace paddle_tune::cuda
