// The mixed-input kernel's epilogue: it scales a tile's totals, and picks their store.
#pragma once

#include "gemm/epilogue/transform.cuh"
#include "gemm/sm90/epilogue/activate.cuh"
#include "gemm/sm90/epilogue/split_k.cuh"
#include "gemm/sm90/epilogue/tma_store.cuh"
#include "gemm/sm90/mixed_input/stage.cuh"

namespace paddle_tune::gemm::mixed_input {

constexpr int kConsumerBarrier = 1;

template <class S>
using Vectors = StagedVectors<S::kChannels, S::kGroupsize == 0, S::kActivates>;

// Only a dense GEMM of fp8 x has a float32 output.
template <class S>
using Channels = Adjacent<S::kNarrow && !S::kAdaptive && S::Weights::kNeedsPromotion>;

template <class S>
__device__ __forceinline__ void meet_consumers() {
  cuda::named_barrier(kConsumerBarrier, S::kConsumerWarps * cuda::kWarpSize);
}

// The first of the tile's tokens that this CTA stores.
__device__ __forceinline__ int first_own_token(const Cta& cta) {
  return cta.rank_k * cta.p.split_run * kChunkTokens;
}

// Where a store from registers goes: the output, or for a gated one the staging buffer.
template <class S>
__device__ __forceinline__ OutputTile direct_tile(const Cta& cta, const Work& work, int tokens) {
  const Output& out = cta.p.output;
  if (!cta.is_gated<S>()) {
    return {out.data, out.n,       cta.out_dtype<S>(), static_cast<unsigned>(work.token),
            tokens,   work.channel};
  }
  char* const staging =
      static_cast<char*>(__cvta_shared_to_generic(cta.shared + cta.p.fused.shared.staging));
  return {staging - first_own_token(cta) * 2 * S::kChannels,
          S::kChannels,
          cta.out_dtype<S>(),
          0,
          tokens,
          0};
}

// Ends a gated store, once this thread has staged its sums. The consumers must also have met before
// it did so, since the buffer may hold the previous tile, or be the ring's.
template <class S>
__device__ __forceinline__ void activate_tile(const Cta& cta, const Work& work, int tokens,
                                              bool is_in_boxes) {
  const uint32_t staging = cta.shared + cta.p.fused.shared.staging;
  const int first = first_own_token(cta),
            rows = min(tokens - first, cta.p.split_run * kChunkTokens);
  meet_consumers<S>();
  activate<S::kChannels, S::kConsumerWarps * cuda::kWarpSize, !S::kNarrow>(
      is_in_boxes ? StagedTile::in_boxes(staging, S::kTokens)
                  : StagedTile::in_rows(staging, S::kChannels),
      rows, cta.p.output, cta.p.fused.activation, work.token + first, work.channel / 2);
}

// Adds the parts of K that the cluster's warpgroups hold, of which this one's is `part`.
template <class S, class BeforeSending>
__device__ __forceinline__ void store_split_k(const Cta& cta, const Consumer<S>& me, int part,
                                              const Totals<S>& totals, const Vectors<S>& vectors,
                                              const OutputTile& tile, uint32_t parity,
                                              BeforeSending before_sending) {
  const Params& p = cta.p;
  const SplitK<S::kChannels / kStripChannels, S::kChunks, S::kWarpgroupsK, S::kConsumerWarps> split{
      cta, cta.shared + p.shared.results, cta.barriers().split(), p.split_run, parity};
  if (threadIdx.x == 0 && p.cluster.k > 1) split.expect();
  before_sending();
  if constexpr (S::kKeepsOwnPart) {
#pragma unroll
    for (int i = 0; i < S::kMmaTiles; ++i) split.send_to_others(me.strip(i), totals[i]);
    // For the vectors.
    cuda::named_barrier(kConsumerBarrier + 1 + me.warpgroup_n, cuda::kWarpgroupSize);
#pragma unroll
    for (int i = 0; i < S::kMmaTiles; ++i) {
      split.template add_others_and_store<Channels<S>>(me.strip(i), totals[i], tile,
                                                       vectors.transform(me.channel(i)));
    }
  } else {
#pragma unroll
    for (int i = 0; i < S::kMmaTiles; ++i) split.send(part, me.strip(i), totals[i]);
    meet_consumers<S>();
    const int channel = AdjacentChannels::reduced_channel(split.strip_received(me.warp));
    split.template store<Channels<S>>(me.warp, tile, vectors.transform(channel));
  }
}

template <class S>
__device__ __forceinline__ void store_narrow(const Consumer<S>& me, const Totals<S>& totals,
                                             const Vectors<S>& vectors, const OutputTile& tile) {
#pragma unroll
  for (int i = 0; i < S::kMmaTiles; ++i) {
    store_directly<Channels<S>>(tile, me.strip(i), totals[i], vectors.transform(me.channel(i)));
  }
}

template <class S>
class Epilogue {
 public:
  __device__ Epilogue(const Cta& cta, const Consumer<S>& me)
      : cta_(cta),
        me_(me),
        out_(cta.p.output),
        boxes_(cta.shared + cta.p.shared.results, me.warpgroup_n, warpgroup_barrier()) {}

  // Each warpgroup fetches its own channels, and its own copy of the token scales.
  __device__ void fetch_vectors(const Work& work) const {
    constexpr int kOwnChannels = S::kChannels / S::kWarpgroupsN;
    if (me_.warpgroup_k > 0) return;
    const int thread = me_.warp % cuda::kWarpgroupWarps * cuda::kWarpSize + cuda::lane_index();
    const int first = me_.warpgroup_n * kOwnChannels;
    vectors().fetch_channels(thread, first, first + kOwnChannels, work.channel);
    if (!out_.x_scale) return;
    for (int i = thread; i < S::kTokens; i += cuda::kWarpgroupSize) {
      vectors().fetch_x_scale(i, min(work.token + i, cta_.p.routing.rows - 1));
    }
  }

  __device__ void store(Totals<S>& totals, const Work& work) {
    const int tokens = min(cta_.p.routing.rows - work.token, S::kTokens);
    cuda::commit_async_copies();
    cuda::wait_for_async_copies<0>();
    if (cta_.is_gated<S>()) meet_consumers<S>();
    store_sums(totals, work, direct_tile<S>(cta_, work, tokens));
    if (cta_.is_gated<S>()) activate_tile<S>(cta_, work, tokens, !S::kNarrow && !splits());
  }

  __device__ void finish() const {
    if constexpr (!S::kNarrow) boxes_.finish();
  }

 private:
  static_assert(!S::kActivates || S::kBoxBuffers == S::kBoxes);

  __device__ bool splits() const {
    return S::kCanSplit && (S::kWarpgroupsK > 1 || cta_.p.cluster.k > 1);
  }

  __device__ void store_sums(Totals<S>& totals, const Work& work, const OutputTile& tile) {
    const Params& p = cta_.p;
    if constexpr (S::kCanSplit) {
      if (splits()) {
        return store_split_k<S>(cta_, me_, me_.warpgroup_k, totals, vectors(), tile, 0, [&] {
          if (cta_.meets_before_split_k()) {
            cuda::relaxed_cluster_barrier();
          } else if (p.shared.results == 0) {
            meet_consumers<S>();
          }
        });
      }
    }
    boxes_.begin();  // Its barrier also makes the vectors visible.
    if constexpr (S::kNarrow) {
      store_narrow<S>(me_, totals, vectors(), tile);
      // The next tile's vectors must not land while these are read.
      if constexpr (S::kPersists) cuda::named_barrier(warpgroup_barrier(), cuda::kWarpgroupSize);
    } else {
      store_boxes(totals, work);
    }
  }

  __device__ int warpgroup_barrier() const { return kConsumerBarrier + 1 + me_.warpgroup_n; }

  __device__ Vectors<S> vectors() const {
    const uint32_t first = cta_.shared + cta_.p.shared.vectors;
    return {out_, first, first + 4 * (kChannelTerms * S::kChannels + me_.warpgroup_n * S::kTokens)};
  }

  __device__ void store_boxes(Totals<S>& totals, const Work& work) {
    constexpr int kBoxChunks = S::kBoxTokens / kChunkTokens;
    vectors().scale_tokens(totals);
    const int channel = me_.channel(0);
    const auto place_of = [&](int box) {
      const int mma_tile = me_.warpgroup_n * S::kMmaTiles + box * S::kBoxTokens / S::kTokens;
      return cuda::Coordinates{work.channel + mma_tile * cuda::kWgmmaRows,
                               work.token + box * S::kBoxTokens % S::kTokens};
    };
#pragma unroll
    for (int i = 0; i < S::kMmaTiles; ++i) {
      const LaneTransform transform = vectors().of_channels(me_.channel(i));
#pragma unroll
      for (int first = 0; first < S::kChunks; first += kBoxChunks) {
        const int box = (i * S::kChunks + first) / kBoxChunks;
        const SwappedStaging staging(boxes_.buffer(box), channel);
#pragma unroll
        for (int chunk = 0; chunk < kBoxChunks; ++chunk) {
          staging.stage(chunk, transform(out_, cuda::chunk_of(totals[i], first + chunk)),
                        cta_.out_dtype<S>());
        }
        if (!cta_.is_gated<S>()) boxes_.send(box, cta_.p.out, place_of);
      }
    }
  }

  const Cta& cta_;
  const Consumer<S>& me_;
  const Output& out_;
  TmaStore<S::kBoxTokens, S::kBoxes, S::kBoxBuffers> boxes_;
};

}  // namespace paddle_tune::gemm::mixed_input
