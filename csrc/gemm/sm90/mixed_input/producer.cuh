// The mixed-input kernel's loads, all from one warp. Its loop stays in the uniform registers, since
// each of its instructions takes an issue slot from the consumers that decode beside it.
#pragma once

#include "gemm/sm90/mixed_input/cta.cuh"

namespace paddle_tune::gemm::mixed_input {

template <class S>
class Producer {
 public:
  __device__ explicit Producer(const Cta& cta)
      : cta_(cta),
        p_(cta.p),
        pipeline_(cta.pipeline<S>()),
        x_ctas_(S::kSharesX ? cta.ctas_along_n() : 0),
        weight_ctas_(S::kSharesWeights ? cta.ctas_along_m() : 0),
        first_(S::kCanSplit ? p_.k_stages.first(cta.rank_k) : 0),
        end_(S::kCanSplit ? p_.k_stages.first(cta.rank_k + 1) : p_.k_stages.each),
        row_of_scales_(S::kChannels * (S::kGroupsize ? size_of(p_.output.vectors[kScale].dtype)
                                                     : S::kDecodeScaleBytes)),
        gated_(cta.is_gated<S>()) {}

  // Brings up to this many stages of a tile's weights into L2, until the previous kernel ends.
  __device__ void prefetch(const Work& work, int stages) const {
    cuda::prefetch_until(cta_.barriers().started(), stages, p_.prefetch, [&](int i) {
      for_each_weight_box(work, first_ + i,
                          [&](int, cuda::Coordinates at) { cuda::prefetch_box(p_.weight, at); });
      const auto prefetch_scales = S::kActivates ? cuda::prefetch_parts : cuda::prefetch_box;
      if (cta_.has_groups<S>()) prefetch_scales(p_.scale, scales_at(work, first_ + i));
      if (cta_.loads_zero_points<S>()) prefetch_scales(p_.zero_points, scales_at(work, first_ + i));
    });
  }

  // The boxes of `x_map` are this CTA's slice of `tokens` rows, and make `x_bytes` a stage in all.
  __device__ void load(const Work& work, const CUtensorMap& x_map, int tokens, int x_bytes) {
    const int slice = S::kSharesX ? cta_.slice_along_n(tokens) : 0;
    const auto load_x = [&](int k_stage, uint32_t x, uint32_t full) {
#pragma unroll
      for (int k = 0; k < S::kStageK; k += cuda::kSwizzleBytes) {
        cuda::load_box(x + k * S::kTokens + slice * cuda::kSwizzleBytes, x_map,
                       {k_stage * S::kStageK + k, work.token + slice}, full, x_ctas_);
      }
    };
    load_stages(work, x_bytes, load_x, [](bool, uint32_t, uint32_t) {});
    if constexpr (S::kZeroStages) load_zero_stages(work);
  }

  // All but x. The whole warp then calls then(whether it is the first, the stage, its `full`
  // barrier).
  template <class Then>
  __device__ void load_weights(const Work& work, Then then) {
    load_stages(work, 0, [](int, uint32_t, uint32_t) {}, then);
  }

  __device__ int first_stage() const { return first_; }
  __device__ void drain() { pipeline_.drain(); }

 private:
  template <class InOneLane, class InAllLanes>
  __device__ void load_stages(const Work& work, int x_bytes, InOneLane load_x, InAllLanes then) {
    const int group_bytes = S::Weights::kHasRunTimeGroups
                                ? p_.group_bytes
                                : (S::kInlineZeros ? 2 : 1) * S::kScaleRows * row_of_scales_;
    const int stage_bytes = x_bytes + S::kWeightBytes + group_bytes;
    const auto eviction = p_.weights_read_once ? cuda::Eviction::kFirst : cuda::Eviction::kNormal;
#pragma unroll 1
    for (int i = first_; i < end_; ++i, pipeline_.advance()) {
      const uint32_t x = cta_.stage(pipeline_.stage()), weights = x + S::kXBytes;
      const uint32_t scales = weights + S::kWeightBytes, full = pipeline_.full();
      pipeline_.wait_until_empty();
      cuda::in_one_lane([&] {
        cuda::arrive_expecting(full, stage_bytes);
        for_each_weight_box(work, i, [&](int offset, cuda::Coordinates at) {
          cuda::load_box(weights + offset, p_.weight, at, full, weight_ctas_, eviction);
        });
        load_x(i, x, full);
        if (cta_.has_groups<S>()) load_scales(scales, p_.scale, scales_at(work, i), full);
        if (cta_.loads_zero_points<S>()) {
          load_scales(scales + p_.shared.scale_bytes, p_.zero_points, scales_at(work, i), full);
        }
      });
      then(i == first_, x, full);
    }
  }

  __device__ static void load_scales(uint32_t to, const CUtensorMap& map, cuda::Coordinates at,
                                     uint32_t full) {
    S::kActivates ? cuda::load_parts(to, map, at, full) : cuda::load_box(to, map, at, full);
  }

  template <class Move>
  __device__ void for_each_weight_box(const Work& work, int stage, Move move) const {
    // Gated, an expert is two matrices, and a CTA's slice is one of them.
    const int slice = S::kSharesWeights ? cta_.slice_along_m(S::kChannels / kStripChannels) : 0;
    const int matrix = work.expert + gated_ * (work.expert + (S::kSharesWeights ? cta_.rank_m : 0));
    S::Weights::template for_each_box<S>(
        stage, work.channel >> gated_, slice, [&](int offset, cuda::Coordinates at) {
          move(offset, {at.column, at.row - gated_ * slice, matrix});
        });
  }

  __device__ cuda::Coordinates scales_at(const Work& work, int stage) const {
    const int row = S::Weights::kHasRunTimeGroups ? stage * S::kStageValues >> p_.group_shift
                                                  : stage * S::kScaleRows;
    return {work.channel >> gated_, row, work.expert};
  }

  __device__ void load_zero_stages(const Work& work) {
    const int groups = groups_per_zero_stage(p_.output.vectors[kScale].dtype);
    const int slice = cta_.slice_along_n(S::kTokens), end = p_.zero_stages.first(cta_.rank_k + 1);
#pragma unroll 1
    for (int i = p_.zero_stages.first(cta_.rank_k); i < end; ++i, pipeline_.advance()) {
      const uint32_t sums = cta_.stage(pipeline_.stage()), full = pipeline_.full();
      pipeline_.wait_until_empty();
      cuda::in_one_lane([&] {
        cuda::arrive_expecting(full, S::kXBytes + groups * row_of_scales_);
        cuda::load_box(sums + slice * cuda::kSwizzleBytes, p_.group_sums,
                       {i * cuda::kSwizzleBytes, work.token + slice}, full, x_ctas_);
        cuda::load_box(sums + S::kXBytes, p_.zero_points, {work.channel, i * groups, work.expert},
                       full);
      });
    }
  }

  const Cta& cta_;
  const Params& p_;
  cuda::Pipeline pipeline_;
  uint16_t x_ctas_, weight_ctas_;
  int first_, end_;  // This CTA's stages of K.
  int row_of_scales_;
  int gated_;  // 0 or 1.
};

}  // namespace paddle_tune::gemm::mixed_input
