// Adds the partial sums of a tile whose K was split, through shared memory and in a fixed order.
//
// A unit is one float4 in each lane of a warp. The blocks that split K own the units in turn. Every
// part sends each unit to its owner's buffer, [part][slot][lane], and the owner adds the parts.
#pragma once

#include "cuda/cluster.cuh"

namespace paddle_tune::cuda {

struct SplitSum {
  static constexpr int kUnitBytes = kWarpSize * sizeof(float4);

  uint32_t buffer;
  uint32_t barrier;  // An mbarrier with one arrival, used once.
  int units;         // In the tile.
  int local_parts;   // Parts of K within a block.
  const ClusterPlace& place;
  int blocks = place.cluster.k, block = place.rank_k;

  __device__ int slots() const { return ceil_div<unsigned>(units, blocks); }
  __device__ int owned_slots() const { return ceil_div<unsigned>(units - block, blocks); }

  // By one thread, at any time after the barrier was initialised.
  __device__ void expect() const {
    arrive_expecting(barrier, owned_slots() * (blocks - 1) * local_parts * kUnitBytes);
  }

  // Sends a warp's consecutive units, of which value(i) gives the ith.
  template <int kCount, class Value>
  __device__ void send(int local_part, int first_unit, Value value) const {
    const int part = block * local_parts + local_part;
    int owner = first_unit % blocks;
    uint32_t address = address_of(part * slots() + first_unit / blocks);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (owner == block) {
        store_shared(address, value(i));
      } else {
        const int rank = place.rank_with_k(owner);
        store_remote(address_in_block(address, rank), value(i), address_in_block(barrier, rank));
      }
      if (++owner == blocks) {
        owner = 0;
        address += kUnitBytes;
      }
    }
  }

  // After a barrier among this block's senders: calls use(unit, sum) for this warp's share.
  template <class Use>
  __device__ void receive(int warp, int warps, Use use) const {
    const int owned = owned_slots(), parts = blocks * local_parts;
    const int part_bytes = slots() * kUnitBytes;
    if (blocks > 1) wait(barrier, 0);
    for (int slot = warp; slot < owned; slot += warps) {
      float4 sum = {0, 0, 0, 0};
#pragma unroll 4
      for (int part = 0; part < parts; ++part) {
        const float4 value = load_shared_float4(address_of(slot) + part * part_bytes);
        sum = {sum.x + value.x, sum.y + value.y, sum.z + value.z, sum.w + value.w};
      }
      use(slot * blocks + block, sum);
    }
  }

 private:
  __device__ uint32_t address_of(int slot) const {
    return buffer + slot * kUnitBytes + lane_index() * sizeof(float4);
  }
};

}  // namespace paddle_tune::cuda
