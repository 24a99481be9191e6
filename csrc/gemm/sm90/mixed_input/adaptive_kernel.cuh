// The mixed-input kernel with adaptive tiles, for every row layout. It has the warps, the ring and
// the main loops of kernel.cuh, and one more warp that schedules.
//
//   scheduler warp: reads the routing --> a queue of tiles, each with its scales and bias
//   producer warp: weights, group scales and only as many rows of x as the tile's width
//   consumer warpgroups: a main loop compiled for that width, then one epilogue for all widths
//
// An expert's rows are dealt evenly to as few tiles as hold them, and a tile multiplies the
// narrowest compiled width that covers its share. Every CTA walks the raster, split or not.
// Barriers beyond those of kernel.cuh: the queue's, one for each queued tile's vectors, and
// `reusable`, which says that the cluster has read the last tile's split-K buffers.
//
// With gathered rows, the scheduler also queues each tile's tokens, behind one more barrier. With a
// sort, the consumers first count the choices for it.
#pragma once

#include "gemm/scheduler/unrouted.cuh"
#include "gemm/sm90/mainloop/mixed_input.cuh"
#include "gemm/sm90/mixed_input/adaptive_producers.cuh"
#include "gemm/sm90/mixed_input/instance.cuh"

namespace paddle_tune::gemm::mixed_input {

// Tries the compiled widths from kWidth down, and leaves the totals past the tile's own at zero.
template <class S, int kWidth = S::kTokens>
__device__ __forceinline__ void multiply_at_width(const Cta& cta, const Consumer<S>& me,
                                                  cuda::Pipeline& pipeline, int first, int tokens,
                                                  Totals<S>& totals) {
  constexpr int kNarrower = narrower_width(S::kWidthMask, kWidth);
  if constexpr (kNarrower > 0) {
    if (tokens <= kNarrower) {
      return multiply_at_width<S, kNarrower>(cta, me, pipeline, first, tokens, totals);
    }
  }
  Totals<S, kWidth / 2> own;
  multiply_tile<S>(cta, me, pipeline, first, own);
#pragma unroll
  for (int i = 0; i < S::kMmaTiles; ++i) {
#pragma unroll
    for (int j = 0; j < S::kSums; ++j) totals[i][j] = j < kWidth / 2 ? own[i][j] : 0;
  }
}

// Stages a wide tile's real chunks. Without kHasChannelTerms, each sum takes one multiplication.
template <class S, DType kDType, bool kHasChannelTerms, class Boxes>
__device__ __forceinline__ void stage_tile(const Consumer<S>& me, const Totals<S>& totals,
                                           const Vectors<S>& vectors, int tokens,
                                           const Boxes& boxes) {
  LaneTransform terms[S::kMmaTiles];
#pragma unroll
  for (int i = 0; i < S::kMmaTiles; ++i) {
    if constexpr (kHasChannelTerms) terms[i] = vectors.of_channels(me.channel(i));
  }
  const SwappedStaging staging(boxes.buffer(0), me.channel(0));
  const int lane_first = lane_token();
  Output out = vectors.out;
  const float factor = kHasChannelTerms ? 1 : out.factor;
  if constexpr (!kHasChannelTerms) out.factor = 1;
#pragma unroll
  for (int first = 0; first < S::kChunks; first += 4) {
    if (first * kChunkTokens >= tokens) break;
    float2 x_scales[4];
#pragma unroll
    for (int c = 0; c < 4 && first + c < S::kChunks; ++c) {
      x_scales[c] = vectors.of_tokens((first + c) * kChunkTokens + lane_first);
    }
#pragma unroll
    for (int c = 0; c < 4 && first + c < S::kChunks; ++c) {
#pragma unroll
      for (int i = 0; i < S::kMmaTiles; ++i) {
        const float4 values = terms[i](out, cuda::chunk_of(totals[i], first + c),
                                       {x_scales[c].x * factor, x_scales[c].y * factor});
        staging.stage(i * S::kChunks + first + c, values, kDType);
      }
    }
  }
}

template <class S>
class AdaptiveConsumer {
 public:
  __device__ AdaptiveConsumer(const AdaptiveCta<S>& cta, int warp)
      : cta_(cta),
        p_(cta.p),
        me_(warp),
        pipeline_(cta.template pipeline<S>()),
        queue_(cta.work_queue()),
        boxes_(cta.shared + p_.shared.results, me_.warpgroup_n,
               kConsumerBarrier + 1 + me_.warpgroup_n) {}

  __device__ __forceinline__ void run() {
    int first = me_.warpgroup_k;  // This warpgroup's first stage of a tile.
    pipeline_.advance(first);
    cta_.barriers().start();
    if (cta_.sorts()) {
      cta_.sort().count(S::kConsumerWarps * cuda::kWarpSize);
      cta_.meet_after_counting();
    }
#pragma unroll 1
    for (int tokens; (tokens = queue_.front_tokens()) >= 0; queue_.release()) {
      if (splits() && queue_.taken() > 0) hand_back_buffers();
      Totals<S> totals;
      multiply_at_width<S>(cta_, me_, pipeline_, first, tokens, totals);
      add_zero_points<S>(cta_, me_, pipeline_, totals);
      store(totals, first);
      if constexpr (S::kWarpgroupsK > 1)
        first = (first - k_stages<S>(cta_)) & (S::kWarpgroupsK - 1);
    }
    if constexpr (!S::kNarrow) boxes_.finish();
  }

 private:
  static_assert((S::kWarpgroupsK & (S::kWarpgroupsK - 1)) == 0);

  __device__ bool splits() const { return S::kNarrow && (S::kWarpgroupsK > 1 || p_.cluster.k > 1); }

  __device__ bool is_gated() const { return cta_.template is_gated<S>(); }

  // Only once there is a next tile, so that no CTA arrives at one that has exited. Every lane
  // tells this CTA, as in WorkQueue::release, and one lane tells each of the others.
  __device__ void hand_back_buffers() const {
    const int lane = cuda::lane_index();
    __syncwarp();
    cuda::arrive(cta_.reusable());
    if (lane < p_.cluster.k && lane != cta_.rank_k) {
      cuda::arrive_in_cluster_if(true,
                                 cuda::address_in_cta(cta_.reusable(), cta_.rank_with_k(lane)));
    }
  }

  __device__ __forceinline__ void store(Totals<S>& totals, int part) {
    const Work work = queue_.peek();
    if (is_gated()) meet_consumers<S>();
    store_sums(totals, work, part);
    if (is_gated()) activate_tile<S>(cta_, work, work.tokens, !S::kNarrow);
  }

  // Parts of K are numbered by their first stage, so the order of their sum is that of the stages,
  // whichever tiles came before.
  __device__ __forceinline__ void store_sums(Totals<S>& totals, const Work& work, int part) {
    const Vectors<S> vectors = cta_.vectors(queue_.slot());
    cuda::wait(cta_.vectors_landed(queue_.slot()), queue_.parity());
    if constexpr (S::kNarrow) {
      const OutputTile tile = direct_tile<S>(cta_, work, work.tokens);
      if (!splits()) return store_narrow<S>(me_, totals, vectors, tile);
      if (queue_.taken() > 0) cuda::wait(cta_.reusable(), (queue_.taken() - 1) % 2);
      store_split_k<S>(cta_, me_, part, totals, vectors, tile, queue_.taken() % 2, [] {});
    } else {
      boxes_.begin();
      if (cta_.template out_dtype<S>() == DType::kFloat16) {
        stage_tile<S, DType::kFloat16, true>(me_, totals, vectors, work.tokens, boxes_);
      } else if (S::kGroupsize == 0 || vectors.has_channel_terms()) {
        stage_tile<S, DType::kBFloat16, true>(me_, totals, vectors, work.tokens, boxes_);
      } else {
        stage_tile<S, DType::kBFloat16, false>(me_, totals, vectors, work.tokens, boxes_);
      }
      const auto place_of = [&](int box) {
        const int mma_tile = me_.warpgroup_n * S::kMmaTiles + box;
        return cuda::clipped_rows(work.channel + mma_tile * cuda::kWgmmaRows, work.token,
                                  work.tokens, S::kTokens);
      };
      if (!is_gated()) {
        boxes_.send(S::kMmaTiles - 1, p_.out, place_of,
                    p_.out_outgrows_l2 ? cuda::Eviction::kFirst : cuda::Eviction::kNormal);
      }
      __syncwarp();  // Else the compiler takes the main loops out of the uniform registers.
    }
  }

  const AdaptiveCta<S>& cta_;
  const Params& p_;
  const Consumer<S> me_;
  cuda::Pipeline pipeline_;
  WorkQueue queue_;
  TmaStore<S::kTokens, S::kMmaTiles, S::kMmaTiles> boxes_;
};

template <class S>
__global__ void __launch_bounds__(S::kThreads, S::kResident)
    adaptive_kernel(const __grid_constant__ AdaptiveParams<S::kWidths> p) {
  extern __shared__ __align__(cuda::kTileAlignment) char shared[];
  const AdaptiveCta<S> cta(p, cuda::shared_address(shared));
  const int warp = cuda::warp_index();
  const int gathering_warps = p.gathers ? Gather<S>::kWarps : 0;
  set_up<S>(cta, warp, gathering_warps);
  if (cta.sorts() && warp < S::kConsumerWarps)
    cta.sort().clear(S::kConsumerWarps * cuda::kWarpSize);
  if (warp < kQueuedWork) {
    cuda::in_one_lane([&] {
      cta.work_queue().init(warp, S::kConsumerWarps + 1 + (S::kNarrow ? 0 : gathering_warps));
      if (p.gathers) cuda::init_barrier(cta.sources_known(warp), cuda::kWarpSize);
      cuda::init_barrier(cta.vectors_landed(warp), cuda::kWarpSize);
    });
    // The wide epilogue always multiplies by these.
    if (!S::kNarrow && !p.output.x_scale) {
      for (int i = cuda::lane_index(); i < S::kTokens; i += cuda::kWarpSize) {
        cuda::store_shared(cta.vectors(warp).x_scales + 4 * i, __float_as_uint(1));
      }
    }
  } else if (warp == S::kConsumerWarps + 1) {
    cuda::in_one_lane([&] {
      cuda::init_barrier(cta.reusable(), S::kConsumerWarps * (cuda::kWarpSize + p.cluster.k - 1));
      if (p.gathers) return;
#pragma unroll
      for (const CUtensorMap& map : p.x_by_width) cuda::prefetch_map(map);
    });
  }
  cuda::synchronize_after_init(p.cluster.size());

  if (warp >= S::kConsumerWarps) {
    if constexpr (S::kMovesRegisters) cuda::shrink_registers<S::kProducerRegisters>();
    if (warp == S::kConsumerWarps) {
      p.gathers ? produce_and_gather(cta) : produce_adaptively(cta, p.x_by_width);
    } else if (warp == S::kConsumerWarps + 1) {
      if (cta.sorts()) {
        cuda::wait_for_previous_kernel();
        cta.meet_after_counting();
        cta.sort().add_up();
      }
      int routed_end;
      with_scheduler<S>(
          p, cta.place(),
          [&](auto scheduler) {
            schedule(cta, scheduler);
            routed_end = scheduler.routed_end();
          },
          cta.sorts() ? cta.sort().ends : 0);
      fill_after_tiles(routed_end, p.routing, p.output.data,
                       p.output.n >> cta.template is_gated<S>());
    } else if constexpr (!S::kNarrow) {
      if (p.gathers) gather_beside_producer(cta, warp - S::kConsumerWarps - 2);
    }
  } else {
    if constexpr (S::kMovesRegisters) cuda::grow_registers<S::kConsumerRegisters>();
    AdaptiveConsumer<S>(cta, warp).run();
  }
}

struct AdaptiveKernels {
  static constexpr bool kAdaptive = true;

  template <class S>
  static const void* of() {
    return reinterpret_cast<void*>(adaptive_kernel<S>);
  }
};

}  // namespace paddle_tune::gemm::mixed_input
