// The block-scaled main loop for a tile that is not swapped: each warpgroup takes 64 tokens and all
// the channels.
//
// A warpgroup alternates between a product and its promotion, which runs at a third of its speed
// beside the other warpgroup's product. The tensor cores stay busy only if nothing else lies
// between two products. So all else happens while one runs: reading scales, waiting for the next
// stage, finding the next tile, and storing the one before.
#pragma once

#include "gemm/sm90/block_scaled/activate.cuh"
#include "gemm/sm90/epilogue/tma_store.cuh"

namespace paddle_tune::gemm::block_scaled {

template <class B>
class UnswappedConsumer {
 public:
  __device__ UnswappedConsumer(const B& cta, cuda::Pipeline& pipeline, WorkQueue& queue, int warp)
      : cta_(cta),
        pipeline_(pipeline),
        queue_(queue),
        warp_(warp),
        first_token_(warpgroup() * cuda::kWgmmaRows),
        scales_offset_(4 * (16 * warp + cuda::lane_index() / 4)),
        boxes_(cta.shared + cta.p.shared.results, warpgroup(), 1 + warpgroup()) {}

  __device__ void run() {
    next_ = queue_.pop();
    while (next_.tokens >= 0) {
      if (!has_tokens(next_)) {
        skip_tile();
      } else if (B::is_half(next_)) {
        multiply_tiles<1>();
      } else {
        multiply_tiles<kMostPasses>();
      }
    }
    boxes_.finish();
  }

 private:
  static constexpr int kMostPasses = B::kMostPasses;
  static constexpr int kPassChannels = B::kChannels / kMostPasses;
  static constexpr int kSegmentSums = B::kSegment / 2;

  __device__ int warpgroup() const { return warp_ / cuda::kWarpgroupWarps; }
  __device__ int stages() const { return cta_.p.k_stages.each; }
  __device__ bool has_tokens(const Work& work) const { return work.tokens > first_token_; }

  // Under nvcc 12, CTAs that share a multiprocessor are one register short.
  __device__ void release(int stage) const {
    if (B::kResident > 1 && __CUDACC_VER_MAJOR__ < 13) return pipeline_.release_from_scratch(stage);
    pipeline_.release(stage);
  }

  __device__ void skip_tile() {
    for (int i = 0; i < stages(); ++i, pipeline_.advance()) {
      pipeline_.wait_until_full();
      release(pipeline_.stage());
    }
    next_ = queue_.pop();
  }

  // Half a tile is a CTA's last.
  template <int kPasses>
  __device__ bool can_go_on() const {
    return kPasses == kMostPasses && has_tokens(next_) && !B::is_half(next_);
  }

  template <int kPasses>
  __device__ void multiply_tiles() {
    Work work = next_;
    aim();
    pipeline_.wait_until_full();
#pragma unroll 1
    for (bool is_first = true; is_first || can_go_on<kPasses>(); is_first = false) {
      start(0);
      if (!is_first) store<kPasses>(work);
      work = next_;
      finish_stage<kPasses, true>(stages() == 1);
#pragma unroll 1
      for (int left = stages() - 1; left > 0; --left) {
        start(0);
        finish_stage<kPasses, false>(left == 1);
      }
    }
    store<kPasses>(work);
  }

  __device__ void aim() {
    x_tile_ = cta_.describe(cta_.x(0) + first_token_ * kBlock, pipeline_.stage());
    weights_tile_ = cta_.describe(cta_.weights(0), pipeline_.stage());
    cuda::pin(x_tile_);
    cuda::pin(weights_tile_);
  }

  __device__ void start(int pass) {
    start_product(sums_, x_tile_, cuda::advance_tile(weights_tile_, pass * kPassChannels * kBlock));
  }

  // A lane's scales in one stage: those of its two tokens, and of each segment.
  struct Scales {
    float tokens[2], segments[B::kWeightScaleBytes / 4];

    __device__ void multiply(float (&factors)[2 * B::kSegments]) const {
#pragma unroll
      for (int i = 0; i < 2 * B::kSegments; ++i) {
        // A tile of whole scale blocks has the same scale in both segments of each.
        factors[i] = tokens[i % 2] * segments[B::kChannels % kBlock ? i / 2 : i / 4 * 2];
      }
    }
  };

  __device__ Scales read_scales(int stage) const {
    const uint32_t tokens = cta_.token_scales(stage) + scales_offset_;
    Scales scales;
#pragma unroll
    for (int first = 0; first < B::kSegments; first += 4) {
      const float4 four = cuda::load_shared_float4(cta_.weight_scales(stage) + 4 * first);
      float* const to = scales.segments + first;
      to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
    }
    scales.tokens[0] = __uint_as_float(cuda::load_shared(tokens));
    scales.tokens[1] = __uint_as_float(cuda::load_shared(tokens + 32));
    return scales;
  }

  // The stage's first product is running.
  template <int kPasses, bool kOpensTile>
  __device__ void finish_stage(bool ends_tile) {
    const int stage = pipeline_.stage();
    const Scales scales = read_scales(stage);
    float factors[2 * B::kSegments];
    if constexpr (kPasses > 1) scales.multiply(factors);
    pipeline_.advance();
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pass > 0) start(pass);
      if (pass == kPasses - 1) {
        aim();
        if (ends_tile) next_ = queue_.pop();
        if constexpr (kPasses == 1) {
          // Between the two branches, the compiler can move this neither among the wgmmas nor
          // behind the wait for them.
          scales.multiply(factors);
          cuda::pin(factors);
        }
        if (!ends_tile || can_go_on<kPasses>()) pipeline_.wait_until_full();
      }
      cuda::wgmma_wait<0>();
      cuda::pin(sums_);
      if (pass == kPasses - 1) release(stage);
#pragma unroll
      for (int j = 0; j < kPassChannels / 2; ++j) {
        const int i = pass * kPassChannels / 2 + j;
        const float product = sums_[j] * factors[i / kSegmentSums * 2 + i % 4 / 2];
        totals_[i] = kOpensTile ? product : totals_[i] + product;
      }
      cuda::pin(totals_);
    }
  }

  // One branch for the whole store, so that bfloat16's instructions lie together.
  template <int kPasses>
  __device__ void store(const Work& work) const {
    if constexpr (B::kActivates) {
      store_activated(cta_, work, warp_, totals_, boxes_);
    } else if (__builtin_expect(cta_.p.args.out_dtype == DType::kFloat16, false)) {
      store_as<kPasses, DType::kFloat16>(work);
    } else {
      store_as<kPasses, DType::kBFloat16>(work);
    }
    __syncwarp();  // Else the compiler takes the main loop out of the uniform registers.
  }

  template <int kPasses, DType kDType>
  __device__ void store_as(const Work& work) const {
    constexpr int kSegments = kPasses * kPassChannels / B::kSegment;
    const Params& p = cta_.p;
    const auto place_of = [&](int segment) {
      return cta_.out_at(work, work.channel + segment * B::kSegment, first_token_);
    };
    boxes_.begin();
#pragma unroll
    for (int segment = 0; segment < kSegments; ++segment) {
      stage_unswapped<B::kSegment>(boxes_.buffer(segment), warp_, totals_ + segment * kSegmentSums,
                                   kDType);
      boxes_.template send<kSegments>(
          segment, p.out, place_of,
          p.out_outgrows_l2 ? cuda::Eviction::kFirst : cuda::Eviction::kNormal);
    }
  }

  const B& cta_;
  cuda::Pipeline& pipeline_;
  WorkQueue& queue_;
  int warp_, first_token_, scales_offset_;
  TmaStore<cuda::kWgmmaRows, B::kSegments, B::kBoxBuffers, B::kSegment> boxes_;
  Work next_;
  uint64_t x_tile_, weights_tile_;
  float totals_[B::kChannels / 2] = {}, sums_[kPassChannels / 2] = {};
};

}  // namespace paddle_tune::gemm::block_scaled
