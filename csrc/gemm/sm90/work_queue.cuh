// Hands a CTA's tiles from the warp that finds them to all its other warps.
#pragma once

#include "cuda/hopper.cuh"
#include "gemm/sm90/plan.h"

namespace paddle_tune::gemm {

// A slot is a Work and two mbarriers: `full`, and `empty` once every reading warp is done with it.
// Each method is for one whole warp.
class WorkQueue {
 public:
  // `lanes` of each reading warp arrive: see cuda::Pipeline.
  __device__ explicit WorkQueue(uint32_t slots, int lanes = cuda::kWarpSize)
      : slots_(slots), lanes_(lanes) {}

  // By one lane of each warp.
  __device__ void init(int warp, int reading_warps) {
    count_ = warp;
    if (count_ >= kQueuedWork) return;
    cuda::init_barrier(full(), 1);
    cuda::init_barrier(empty(), reading_warps * lanes_);
  }

  __device__ void push(const Work& work) {
    cuda::wait(empty(), parity() ^ 1);
    if (cuda::elect_one_lane()) {
      cuda::store_shared(address(), reinterpret_cast<const float4&>(work));
      cuda::arrive(full());
    }
    ++count_;
  }

  // A main loop reads this again when it ends, to spare the registers.
  __device__ Work front() const {
    cuda::wait(full(), parity());
    return peek();
  }

  __device__ int front_tokens() const {
    cuda::wait(full(), parity());
    return static_cast<int16_t>(
        cuda::uniform(cuda::load_shared(address() + offsetof(Work, tokens))));
  }

  // The front, once it is known to be there.
  __device__ Work peek() const {
    const float4 bits = cuda::load_shared_float4(address());
    const auto field = [](float value) { return cuda::uniform(__float_as_int(value)); };
    const int last = field(bits.w);
    return {field(bits.x),         field(bits.y),        field(bits.z), static_cast<int16_t>(last),
            (last & 1 << 16) != 0, (last & 1 << 24) != 0};
  }

  __device__ Work pop() {
    const Work work = front();
    release();
    return work;
  }

  __device__ void release() {
    if (lanes_ < cuda::kWarpSize) __syncwarp();
    cuda::arrive_if(cuda::lane_index() < lanes_, empty());
    ++count_;
  }

  // How many tiles this warp has pushed or released, and the slot and phase of the next.
  __device__ unsigned taken() const { return count_; }
  __device__ int slot() const { return count_ % kQueuedWork; }
  __device__ uint32_t parity() const { return count_ / kQueuedWork % 2; }

 private:
  __device__ uint32_t address() const { return slots_ + slot() * kWorkSlotBytes; }
  __device__ uint32_t full() const { return address() + sizeof(Work); }
  __device__ uint32_t empty() const { return full() + cuda::kBarrierBytes; }

  uint32_t slots_;
  int lanes_;
  unsigned count_ = 0;
};

}  // namespace paddle_tune::gemm
