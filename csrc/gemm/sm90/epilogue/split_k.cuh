// Adds the partial sums of a swapped tile whose K was split, through shared memory and in a fixed
// order.
//
// A unit is a warp's strip of 16 channels by a chunk of 8 tokens: one float4 a lane. Each block of
// the split owns a run of chunks. Every part sends each unit to its owner's buffer, laid out as
// [part][chunk][strip]. The owner reads across strips, so that a warp has 64 channels of a token.
#pragma once

#include "cuda/cluster.cuh"
#include "cuda/convert.cuh"

namespace paddle_tune::cuda {

template <int kStrips, int kChunks, int kLocalParts, int kWarps>
struct SplitSum {
  const ClusterPlace& place;
  uint32_t buffer;
  uint32_t barrier;  // An mbarrier with one arrival, used once.
  int run;           // The chunks that a block owns; the last blocks may have fewer, or none.

  // By one thread, at any time after the barrier was initialised.
  __device__ void expect() const {
    arrive_expecting(barrier, owned() * (place.cluster.k - 1) * kLocalParts * kChunkBytes);
  }

  __device__ void send(int local_part, int strip, const float (&sums)[4 * kChunks]) const {
    const int part = place.rank_k * kLocalParts + local_part;
    const uint32_t first = buffer + part * run * kChunkBytes + offset(strip, lane_index());
    int owner = 0, within = 0;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const uint32_t address = first + within * kChunkBytes;
      if (owner == place.rank_k) {
        store_shared(address, chunk_of(sums, chunk));
      } else {
        const int rank = place.rank_with_k(owner);
        store_remote(address_in_block(address, rank), chunk_of(sums, chunk),
                     address_in_block(barrier, rank));
      }
      if (++within == run) within = 0, ++owner;
    }
  }

  // In receive(), a lane stands for row lane % 8 (and the row 8 below) of this strip.
  __device__ static int strip_received(int warp) { return warp % kQuads * 4 + lane_index() / 8; }

  // After a barrier among this block's senders: calls use(token, sums) for this warp's share of the
  // tile's first `tokens` tokens, two at a time.
  template <class Use>
  __device__ void receive(int warp, int tokens, Use use) const {
    constexpr int kStep = kWarps / kQuads, kBatch = kChunks < 8 ? 1 : 4;
    const int first_token = place.rank_k * run * 8, parts = place.cluster.k * kLocalParts;
    const int pairs = min(4 * owned(), (tokens - first_token + 1) >> 1);
    const int strip = strip_received(warp), row = lane_index() % 8;
    if (place.cluster.k > 1) wait(barrier, 0);
#pragma unroll 1
    for (int pair = warp / kQuads; pair < pairs; pair += kBatch * kStep) {
      uint32_t addresses[kBatch];
      float4 sums[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const unsigned at = min(pair + i * kStep, pairs - 1);
        addresses[i] = buffer + at / 4 * kChunkBytes + offset(strip, 4 * row + at % 4);
      }
#pragma unroll 2
      for (int part = 0; part < parts; ++part) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const float4 v = load_shared_float4(addresses[i] + part * run * kChunkBytes);
          sums[i] = {sums[i].x + v.x, sums[i].y + v.y, sums[i].z + v.z, sums[i].w + v.w};
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (pair + i * kStep < pairs) use(first_token + 2 * (pair + i * kStep), sums[i]);
      }
    }
  }

 private:
  static constexpr int kChunkBytes = kStrips * kSplitUnitBytes;
  static constexpr int kQuads = kStrips / 4;  // Of strips: 64 channels.
  static_assert(kWarps % kQuads == 0);

  __device__ int owned() const { return max(min(kChunks - place.rank_k * run, run), 0); }

  // Swizzled, so that neither senders nor receivers meet bank conflicts.
  __device__ static int offset(int strip, int sending_lane) {
    return strip * kSplitUnitBytes + (sending_lane ^ sending_lane >> 3) * 16;
  }
};

}  // namespace paddle_tune::cuda
