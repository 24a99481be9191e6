// The split-K store: adds the partial sums of a swapped tile through the cluster's shared memory,
// in a fixed order.
//
// A unit is a warp's strip of 16 channels by a chunk of 8 tokens: one float4 a lane. Each CTA of
// the split owns a run of chunks. Every part sends each unit to its owner's buffer, laid out as
// [part][chunk][strip]. The owner reads across strips, so that a warp has 64 channels of a token.
#pragma once

#include "cuda/cluster.cuh"
#include "gemm/epilogue/direct_store.cuh"

namespace paddle_tune::gemm {

template <int kStrips, int kChunks, int kLocalParts, int kWarps>
struct SplitK {
  const cuda::ClusterPlace& place;
  uint32_t buffer;
  uint32_t barrier;  // An mbarrier with one arrival, and a phase for each tile.
  int run;           // The chunks that a CTA owns; the last CTAs may have fewer, or none.
  uint32_t parity = 0;

  // By one thread, at any time after the barrier was initialised.
  __device__ void expect() const {
    cuda::arrive_expecting(barrier, owned() * (place.cluster.k - 1) * kLocalParts * kChunkBytes);
  }

  __device__ void send(int local_part, int strip, const float (&sums)[4 * kChunks]) const {
    const int part = place.rank_k * kLocalParts + local_part;
    const uint32_t first = buffer + part * run * kChunkBytes + offset(strip, cuda::lane_index());
    int owner = 0, within = 0;
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const uint32_t address = first + within * kChunkBytes;
      if (owner == place.rank_k) {
        cuda::store_shared(address, swap_pairs(cuda::chunk_of(sums, chunk)));
      } else {
        const int rank = place.rank_with_k(owner);
        cuda::store_remote(cuda::address_in_cta(address, rank),
                           swap_pairs(cuda::chunk_of(sums, chunk)),
                           cuda::address_in_cta(barrier, rank));
      }
      if (++within == run) within = 0, ++owner;
    }
  }

  // In store(), a lane stands for row lane % 8 (and the row 8 below) of this strip.
  __device__ static int strip_received(int warp) {
    return warp % kQuads * 4 + cuda::lane_index() / 8;
  }

  // After a barrier among this CTA's senders: adds and stores this warp's share of the tile.
  // transform(token, sums) takes two tokens at a time.
  template <class Channels, class Transform>
  __device__ void store(int warp, const OutputTile& tile, Transform transform) const {
    constexpr int kStep = kWarps / kQuads, kBatch = kChunks < 8 ? 1 : 4;
    const int first_token = place.rank_k * run * 8, parts = place.cluster.k * kLocalParts;
    const int pairs = min(4 * owned(), (tile.tokens - first_token + 1) >> 1);
    const int strip = strip_received(warp), row = cuda::lane_index() % 8;
    if (place.cluster.k > 1) cuda::wait(barrier, parity);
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
          const float4 v =
              swap_pairs(cuda::load_shared_float4(addresses[i] + part * run * kChunkBytes));
          sums[i] = {sums[i].x + v.x, sums[i].y + v.y, sums[i].z + v.z, sums[i].w + v.w};
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (pair + i * kStep >= pairs) continue;
        const int token = first_token + 2 * (pair + i * kStep);
        Channels::store_tokens(tile, strip, token, transform(token, sums[i]));
      }
    }
  }

  // Where each CTA has one part, there is a shorter way: a thread sends only the chunks that other
  // CTAs own, and adds their parts of its own to its registers. The buffer is
  // [sender][chunk][strip].
  __device__ void send_to_others(int strip, const float (&sums)[4 * kChunks]) const {
    static_assert(kLocalParts == 1);
#pragma unroll 1
    for (int step = 1; step < place.cluster.k; ++step) {
      const int owner =
          place.rank_k + step - (place.rank_k + step < place.cluster.k ? 0 : place.cluster.k);
      const int rank = place.rank_with_k(owner), first = owner * run;
      const uint32_t to = cuda::address_in_cta(lane_slot(step, strip), rank) - first * kChunkBytes;
      const uint32_t landed = cuda::address_in_cta(barrier, rank);
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        if (static_cast<unsigned>(chunk - first) < run) {
          cuda::store_remote(to + chunk * kChunkBytes, swap_pairs(cuda::chunk_of(sums, chunk)),
                             landed);
        }
      }
    }
  }

  template <class Channels, class Transform>
  __device__ void add_others_and_store(int strip, const float (&sums)[4 * kChunks],
                                       const OutputTile& tile, Transform transform) const {
    const int first = place.rank_k * run;
    const uint32_t from = lane_slot(1, strip) - first * kChunkBytes;
    const auto part = [&](int step, int chunk) {
      return swap_pairs(cuda::load_shared_float4(from + ((step - 1) * run + chunk) * kChunkBytes));
    };
    const auto add = [](float4 a, float4 b) {
      return float4{a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
    };
    cuda::wait(barrier, parity);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      if (static_cast<unsigned>(chunk - first) >= run) continue;
      float4 total = add(cuda::chunk_of(sums, chunk), part(1, chunk));
#pragma unroll 1
      for (int step = 2; step < place.cluster.k; ++step) total = add(total, part(step, chunk));
      Channels::store_chunk(tile, strip, chunk,
                            transform(chunk * kChunkTokens + lane_token(), total));
    }
  }

 private:
  // A vector store fixes which totals lie in even registers. In the plain order, each would share
  // its register bank with the wgmma sum that the main loop adds to it.
  __device__ static float4 swap_pairs(float4 v) { return {v.y, v.x, v.w, v.z}; }

  __device__ uint32_t lane_slot(int step, int strip) const {
    return buffer + (step - 1) * run * kChunkBytes + strip * cuda::kSplitUnitBytes +
           cuda::lane_index() * 16;
  }

  static constexpr int kChunkBytes = kStrips * cuda::kSplitUnitBytes;
  static constexpr int kQuads = kStrips / 4;  // Of strips: 64 channels.
  static_assert(kWarps % kQuads == 0);

  __device__ int owned() const { return max(min(kChunks - place.rank_k * run, run), 0); }

  // Swizzled, so that neither senders nor receivers meet bank conflicts.
  __device__ static int offset(int strip, int sending_lane) {
    return strip * cuda::kSplitUnitBytes + (sending_lane ^ sending_lane >> 3) * 16;
  }
};

}  // namespace paddle_tune::gemm
