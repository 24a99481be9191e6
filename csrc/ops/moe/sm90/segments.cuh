// Multiplies a CTA's segments. A segment is some strips of one expert's weights, times the rows of
// a few of its choices. The stages of all segments form one sequence, of which each warp takes an
// equal run. A warp copies its run's scales and x at the start, and streams the codes through a
// ring of its own. So warps meet only at the end, to add their sums in a fixed order.
// Only an x that must be quantised is the work of the whole CTA.
#pragma once

#include "gemm/scheduler/dense.cuh"
#include "ops/moe/sm90/quantized_rows.cuh"

namespace paddle_tune::moe::few_tokens {

using gemm::kStripChannels;
using gemm::mixed_input::sm80::SixteenBitLoops;

// A quotient of small numbers, in far fewer instructions than an integer division.
__device__ __forceinline__ int small_quotient(int value, int divisor) {
  return __fdividef(value + 0.5f, divisor);
}

// The routing, as every warp holds it: a choice in each lane. Masks have a bit for each choice.
struct Choices {
  int expert;        // `experts` itself if the choice has none.
  unsigned same;     // Those with this lane's expert.
  unsigned leaders;  // The first of each of the CTA's segments.

  // Past L1, since down reads it before it waits.
  __device__ static int expert_of(const Params& p, int choice) {
    const unsigned id = gemm::routing_value(p.ids, min(choice, p.choices - 1));
    return choice < p.choices ? min(id, p.experts) : p.experts;
  }

  // This lane's choice is the given row of its segment.
  __device__ int row(const Params& p, int lane) const {
    return __popc(same & ((1u << lane) - 1)) & (p.most_rows - 1);
  }

  __device__ int expert_at(int leader) const {
    return __shfl_sync(cuda::kAllLanes, expert, leader);
  }

  // The choice in a row of the leader's segment, or -1.
  __device__ int member(const Params& p, int leader, int row) const {
    unsigned members = __shfl_sync(cuda::kAllLanes, same, leader) >> leader << leader;
#pragma unroll
    for (int i = 1; i < kMostRows; ++i) members &= members - (row >= i);
    return row < p.most_rows ? __ffs(members) - 1 : -1;
  }
};

// As the main loop wants a warp's tile described. gate_up has a gate's strip and an up's, one
// segment, and the rows of x that this needs. down has one strip, and a row for every choice.
template <DType kXType, bool kIsGateUp>
struct StripTile {
  static constexpr bool kGated = kIsGateUp, kIsFp8 = kXType == DType::kFloat8E4M3;
  static constexpr DType kX = kIsFp8 ? DType::kFloat16 : kXType;  // In shared memory.
  // Whether a launch in between narrows the activations. For fp8, down does.
  static constexpr bool kIsNarrowed = kXType == DType::kFloat16;
  using Loops = std::conditional_t<kIsFp8, Fp8Loops, SixteenBitLoops>;
  static constexpr int kStrips = kGated ? 2 : 1, kChunks = 1, kChunksALoad = 1, kSpan = kStageK;
  using Sums = float[kStrips][1][4];
};

template <class T, int kMatrices>
struct Stage {
  const Params& p;
  uint32_t x, weights, scales, zero_points;  // The lane's.

  __device__ void load_x(uint32_t (&b)[4], int, int k) const { cuda::load_matrices(b, x + 2 * k); }
  __device__ void load_weights(uint32_t (&words)[4], int strip, int k) const {
    cuda::load_matrices(words, weights + (strip * kStageK + k) * 8 * kMatrices);
  }
  __device__ int group_index(int strip, int k) const {
    return ((k >> p.group_row_shift) * T::kStrips + strip) * kStripChannels;
  }
};

// A place in a warp's run.
struct Cursor {
  unsigned leaders;  // Of this segment and the later ones.
  int stage, left;   // In the segment; and how many the run still has.

  __device__ int leader() const { return __ffs(leaders) - 1; }
  __device__ void next_segment() { leaders &= leaders - 1, stage = 0; }
};

// By all threads of the CTA.
template <class T>
class SegmentProducts {
 public:
  // `strip` is the first among an expert's.
  __device__ SegmentProducts(const Params& p, char* shared, const Choices& choices, int strip)
      : p_(p), shared_(shared), choices_(choices), strip_(strip) {
    const int warps = blockDim.x / cuda::kWarpSize;
    const int stages = (T::kGated ? 1 : __popc(choices.leaders)) * segment_stages();
    run_ = max(small_quotient(stages + warps - 1, warps), 1);
    const int first = warp_ * run_;
    segment_ = T::kGated ? 0 : small_quotient(first, segment_stages());
    start_ = {choices.leaders, first - segment_ * segment_stages(), min(stages - first, run_)};
#pragma unroll 1
    for (int i = 0; i < segment_; ++i) start_.leaders &= start_.leaders - 1;
    fetched_ = start_;
    aim();
  }

  // down waits for the previous kernel in here, once it has asked for all but x.
  __device__ void run() {
    if constexpr (!T::kGated) {
      fill_ring();
      cuda::wait_for_previous_kernel();
      cuda::let_next_kernel_start();
    }
    if constexpr (T::kIsFp8) {
      // Loads return in order, so x is asked for before the weights.
      auto rows = quantized_rows();
      if (T::kGated) fill_ring();
      rows.finish(shared_);
    } else if constexpr (T::kGated) {
      fill_ring();
    } else {
      for_each_part([&](const Cursor& at, int, int stages) { fetch_x(at, stages); });
      cuda::finish_async_copies();
    }
    T::Loops::multiply(p_, *this);
    cuda::wait_for_async_copies<0>();
    __syncthreads();
  }

  // After run(), by any thread: the product with its scales, and the bias.
  __device__ float value(int segment, int expert, int strip, int row, int choice,
                         int channel) const {
    const int first = small_quotient(segment * segment_stages(), run_);
    const int last = small_quotient((segment + 1) * segment_stages() - 1, run_);
    float sum = 0;
#pragma unroll 1
    for (int warp = first; warp <= last; warp += 4) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sum += warp + i <= last ? sums(segment + warp + i, strip, row)[channel] : 0;
      }
    }
    sum = sum * T::Loops::template divisor<T::kX>(p_) * channel_scale(segment, strip, channel) *
          row_scale(row, choice);
    if (!p_.bias) return sum;
    const int64_t index = int64_t{strip_of(expert, strip)} * kStripChannels + (channel & ~1);
    const float2 pair = cuda::load_global_pair(p_.bias, index, p_.bias_dtype);
    return sum + (channel % 2 ? pair.y : pair.x);
  }

  template <class Loop>
  __device__ void multiply() {
    const int position = segment_ * segment_stages() + start_.stage;
    const auto own = [&](const GroupArray& array) {
      return address(array.offset) + position * array.stage_bytes +
             lane_ / 4 * 2 * array.channel_bytes;
    };
    const uint32_t first = ring(), last = first + (kStages - 1) * stage_bytes();
    Stage<T, Loop::kMatrices> stage{p_, 0, first, own(p_.scales), own(p_.zero_points)};
#pragma unroll 1
    for (Cursor at = start_; at.left > 0; at.next_segment(), ++segment_) {
      // A row that the segment lacks reaches only sums that are not kept. It reads spare memory,
      // since repeating another row's address would be a bank conflict.
      const int row = lane_ % 8, choice = choices_.member(p_, at.leader(), row);
      const int x_step = choice < 0 ? 0 : 2 * kStageK;
      const uint32_t spare = address(p_.x_offset - kSpareBytes) + 16 * row;
      stage.x = (choice < 0 ? spare : x_row(choice, row)) + x_step * at.stage + lane_ / 8 * 16;
      typename T::Sums sums = {};
      int stages = min(at.left, segment_stages() - at.stage);
      at.left -= stages;
#pragma unroll 1
      for (; stages > 0; --stages) {
        cuda::wait_for_async_copies<kStages - 1>();
        __syncwarp();
        Loop::multiply(stage, sums);
        __syncwarp();
        fetch_codes<Loop::kMatrices>(stage.weights);
        cuda::commit_async_copies();
        stage.weights = stage.weights == last ? first : stage.weights + stage_bytes();
        stage.x += x_step;
        stage.scales += p_.scales.stage_bytes;
        stage.zero_points += p_.zero_points.stage_bytes;
      }
      keep(sums);
      if (T::kGated && T::kIsFp8)
        break;  // Its one segment is done, and saying so spares registers.
    }
  }

 private:
  __device__ int segment_stages() const { return ceil_div<unsigned>(p_.k, kStageK); }
  __device__ int stage_bytes() const { return T::kStrips * p_.code_bytes; }
  __device__ uint32_t address(int offset) const { return cuda::shared_address(shared_) + offset; }
  // The lane's piece of its warp's first stage.
  __device__ uint32_t ring() const { return address(warp_ * kStages * stage_bytes() + 16 * lane_); }
  __device__ uint32_t x_row(int choice, int row) const {
    return address(p_.x_offset + (T::kGated ? row : choice) * p_.x_pitch);
  }
  __device__ float* sums(int place, int strip, int row) const {
    return reinterpret_cast<float*>(shared_ + p_.sums_offset) +
           ((place * T::kStrips + strip) * p_.most_rows + row) * kStripChannels;
  }
  __device__ unsigned strips() const { return p_.n / unsigned{kStripChannels}; }
  __device__ unsigned strip_of(unsigned matrix, int strip) const {
    return matrix * strips() + strip_ + strip * (strips() / 2);
  }

  __device__ DType scale_dtype() const { return T::kIsFp8 ? p_.scale_dtype : DType::kFloat32; }
  __device__ bool has_channel_scales() const { return !T::kIsFp8 || p_.channel_scales; }

  __device__ float channel_scale(int segment, int strip, int channel) const {
    if (!has_channel_scales()) return 1;
    const char* const scales = shared_ + p_.channel_scales_offset +
                               (segment * T::kStrips + strip) * kStripChannels * sizeof(float);
    if (scale_dtype() == DType::kFloat32) return reinterpret_cast<const float*>(scales)[channel];
    return cuda::unpack_pair(reinterpret_cast<const uint16_t*>(scales)[channel], scale_dtype()).x;
  }

  __device__ float row_scale(int row, int choice) const {
    if constexpr (T::kIsFp8) {
      return reinterpret_cast<float*>(shared_ + p_.row_scales_offset)[T::kGated ? row : choice];
    }
    return T::kIsNarrowed && !T::kGated ? __ldcg(p_.row_scales + choice) : 1;
  }

  __device__ auto quantized_rows() const {
    if constexpr (T::kGated) {
      const int leader = start_.leader();
      const int members = __popc(__shfl_sync(cuda::kAllLanes, choices_.same, leader) >> leader);
      return QuantizedRows<false>(p_, min(members, p_.most_rows), [&](int row) {
        const int choice = choices_.member(p_, leader, row);
        return choice < 0 ? -1 : small_quotient(choice, p_.top_k);
      });
    } else {
      return QuantizedRows<true>(p_, p_.choices, [&](int choice) {
        return choices_.expert_at(choice) < p_.experts ? choice : -1;
      });
    }
  }

  // A group of copies for each stage. The first also has the scales, and gate_up's 16-bit x.
  __device__ void fill_ring() {
    fetch_codes(ring());
    for_each_part([&](const Cursor& at, int segment, int stages) {
      fetch_scales(at, segment, stages);
      if (T::kGated && !T::kIsFp8) fetch_x(at, stages);
    });
    cuda::commit_async_copies();
#pragma unroll 1
    for (int i = 1; i < kStages; ++i) {
      fetch_codes(ring() + i * stage_bytes());
      cuda::commit_async_copies();
    }
  }

  // Calls use(its start, its segment, its stages) for the run's share of each segment.
  template <class Use>
  __device__ void for_each_part(Use use) const {
    int segment = segment_;
#pragma unroll 1
    for (Cursor at = start_; at.left > 0; at.next_segment(), ++segment) {
      const int stages = min(at.left, segment_stages() - at.stage);
      use(at, segment, stages);
      if (T::kGated) break;
      at.left -= stages;
    }
  }

  __device__ void aim() {
    codes_ = p_.codes +
             uint64_t{strip_of(choices_.expert_at(fetched_.leader()), 0)} * p_.strip_bytes +
             fetched_.stage * p_.code_bytes + 16 * lane_;
  }

  // The next stage, if there is one. Here and below, everything past K is zero.
  template <int kMatrices = 0>
  __device__ void fetch_codes(uint32_t to) {
    const int bytes = kMatrices ? kMatrices * 1024 : p_.code_bytes;
    const bool is_whole = (fetched_.stage + 1) * kStageK <= p_.k;
#pragma unroll
    for (int strip = 0; strip < T::kStrips; ++strip) {
      const char* const from = codes_ + uint64_t{strip * (strips() / 2)} * p_.strip_bytes;
#pragma unroll
      for (int at = 0; at < (kMatrices ? kMatrices : 2) * 1024; at += 512) {
        cuda::copy_async_if(fetched_.left > 0 && at < bytes, to + strip * bytes + at, from + at,
                            is_whole || 2 * at < bytes);
      }
    }
    codes_ += bytes;
    --fetched_.left;
    if (++fetched_.stage == segment_stages() && !T::kGated) {
      fetched_.next_segment();
      aim();
    }
  }

  __device__ void fetch_scales(const Cursor& at, int segment, int stages) const {
    const unsigned expert = choices_.expert_at(at.leader());
    const auto fetch = [&](const GroupArray& array) {
      if (!array.data) return;
      const int shift = __ffs(array.channel_bytes) - 1;  // A strip has as many pieces as these.
      const int first_row = at.stage * kStageK >> p_.group_row_shift;
      const uint32_t to =
          address(array.offset) + (segment * segment_stages() + at.stage) * array.stage_bytes;
#pragma unroll 1
      for (unsigned piece = lane_; 16 * piece < stages * array.stage_bytes; piece += 32) {
        const unsigned row = first_row + (piece >> shift) / T::kStrips;
        const unsigned strip =
            strip_of(expert * p_.group_rows + row, (piece >> shift) % T::kStrips);
        const char* const from = array.data + uint64_t{strip} * (16u << shift) +
                                 16 * (piece & (array.channel_bytes - 1));
        cuda::copy_async_if(true, to + 16 * piece, from, row < p_.group_rows);
      }
    };
    fetch(p_.scales);
    fetch(p_.zero_points);
    if (!has_channel_scales()) return;
    const unsigned pieces = scale_dtype() == DType::kFloat32 ? 4 : 2, piece = lane_ % 4;
    cuda::copy_async_if(
        at.stage == 0 && lane_ < 4 * T::kStrips && piece < pieces,
        address(p_.channel_scales_offset) + 16 * (4 * segment * T::kStrips + lane_),
        p_.channel_scales + uint64_t{strip_of(expert, lane_ / 4)} * (16 * pieces) + 16 * piece);
  }

  __device__ void fetch_x(const Cursor& at, int stages) const {
    unsigned members = __shfl_sync(cuda::kAllLanes, choices_.same, at.leader());
    members = members >> at.leader() << at.leader();
    const int first = 2 * kStageK * at.stage, end = first + 2 * kStageK * stages;
#pragma unroll 1
    for (int row = 0; row < p_.most_rows && members; ++row, members &= members - 1) {
      const int choice = __ffs(members) - 1;
      const unsigned source = T::kGated ? small_quotient(choice, p_.top_k) : choice;
      const char* const from = p_.x + uint64_t{source} * (2u * p_.k);
#pragma unroll 1
      for (int byte = first + 16 * lane_; byte < end; byte += 16 * cuda::kWarpSize) {
        cuda::copy_async_if(true, x_row(choice, row) + byte, from + byte, byte < 2 * p_.k);
      }
    }
  }

  // A later warp never has an earlier segment, so no two share a place.
  __device__ void keep(const typename T::Sums& all) const {
#pragma unroll
    for (int strip = 0; strip < T::kStrips; ++strip) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int row = lane_ % 4 * 2 + i;
        auto* const to = reinterpret_cast<float2*>(sums(segment_ + warp_, strip, row)) + lane_ / 4;
        if (row < p_.most_rows) *to = {all[strip][0][i], all[strip][0][2 + i]};
      }
    }
  }

  const Params& p_;
  char* const shared_;
  const Choices& choices_;
  const unsigned strip_, lane_ = cuda::lane_index();
  const int warp_ = cuda::warp_index();
  int run_, segment_;  // The stages of each warp, and the segment that this one multiplies next.
  Cursor start_, fetched_;
  const char* codes_;  // The lane's piece of the next stage to fetch.
};

}  // namespace paddle_tune::moe::few_tokens
