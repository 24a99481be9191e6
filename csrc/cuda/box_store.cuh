// A warpgroup's way out: boxes of 16-bit results go through two staging buffers to TMA, which
// clips them at the edges of the output.
#pragma once

#include "cuda/hopper.cuh"
#include "cuda/wgmma.cuh"

namespace paddle_tune::cuda {

// A box has kRows rows of 64 values, swizzled as TMA expects.
template <int kRows>
class BoxStore {
 public:
  static constexpr int kBoxBytes = kRows * kSwizzleBytes;

  // `buffers` has room for two boxes. The named barrier is this warpgroup's own.
  __device__ BoxStore(uint32_t buffers, int barrier_id)
      : buffers_(buffers), barrier_id_(barrier_id) {}

  // Where byte `byte` of a row of the current box goes.
  __device__ uint32_t address(int row, int byte) const {
    return buffers_ + current_ + row * kSwizzleBytes + (byte ^ (row % 8 * 16));
  }

  // By the whole warpgroup, once it has filled the current box.
  __device__ void send(const CUtensorMap& map, Coordinates at) {
    expose_stores_to_tma();
    finish();  // The other buffer is then free, and the barrier tells everyone.
    named_barrier(barrier_id_, kWarpgroupSize);
    if (leads()) store_box(map, at, buffers_ + current_);
    current_ ^= kBoxBytes;
  }

  // Before the block exits.
  __device__ void finish() const {
    if (leads()) wait_for_box_reads();
  }

 private:
  __device__ static bool leads() { return threadIdx.x % kWarpgroupSize == 0; }

  uint32_t buffers_;
  int barrier_id_;
  uint32_t current_ = 0;
};

}  // namespace paddle_tune::cuda
