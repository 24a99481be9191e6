// Finds a block's tiles in all three layouts. Routing is read here, on the device, and nowhere
// else: an index or a count out of range yields no work or less work.
#pragma once

#include "gemm/sm90/scheduler/work_queue.cuh"

namespace paddle_tune::fp8_block {

// Used by one whole warp. Its cluster takes every `clusters`th position of the raster.
template <int kTokens, int kChannels, bool kHasHalves>
class Schedule {
 public:
  __device__ Schedule(const Params& p, int rank_m, int rank_n)
      : p_(p), rank_m_(rank_m), rank_n_(rank_n), position_(cuda::cluster_index()) {
    if (layout() == Layout::kMasked) count_masked_tiles();
  }

  __device__ Work next() {
    const Work work = layout() == Layout::kContiguous ? contiguous() : counted();
    position_ += p_.clusters;
    return work;
  }

 private:
  static constexpr int kLanes = cuda::kWarpSize;

  __device__ Layout layout() const { return p_.args.problem.layout; }

  // Past L1, which may hold what a prefetch read before the previous kernel had written it.
  __device__ int routing(int index) const { return cuda::load_past_l1(p_.args.routing + index); }

  __device__ static Work none() { return {0, 0, 0, -1, false}; }

  __device__ Work place(cuda::TileIndex tile, int rows, int group) const {
    const int token = (tile.m * p_.cluster.m + rank_m_) * kTokens;
    const int16_t tokens = max(min(rows - token, kTokens), 0);
    return {token, (tile.n * p_.cluster.n + rank_n_) * kChannels, group, tokens, true};
  }

  // For the layouts whose number of tiles is known.
  __device__ Work counted() {
    const int round = position_ - cuda::cluster_index();
    const bool in_halves = kHasHalves && 2 * (tiles_ - round) <= p_.clusters;
    const int index = in_halves ? round + cuda::cluster_index() / 2 : position_;
    if (index >= tiles_) return none();
    Work work =
        layout() == Layout::kDense ? place(p_.raster.at(index), p_.args.rows, 0) : masked(index);
    work.is_half = in_halves;
    if (in_halves) work.channel += cuda::cluster_index() % 2 * kChannels / 2;
    return work;
  }

  // The expert of a block of rows, or -1.
  __device__ int expert_of(int block) const {
    const int expert = block < ceil_div(p_.args.rows, kBlock) ? routing(block * kBlock) : -1;
    return expert >= 0 && expert < p_.args.problem.groups ? expert : -1;
  }

  // Each lane looks at one of the next positions, so a long tail of padding costs one load.
  __device__ Work contiguous() {
    const int lane = cuda::lane_index();
    for (; position_ < p_.raster.count(); position_ += kLanes * p_.clusters) {
      const int mine = position_ + lane * p_.clusters;
      int own = -1, partner = -1;
      if (mine < p_.raster.count()) {
        const int block = p_.raster.at(mine).m * p_.cluster.m + rank_m_;
        own = expert_of(block);
        partner = p_.cluster.m == 1 ? own : expert_of(block ^ 1);
      }
      const unsigned real = __ballot_sync(cuda::kAllLanes, own >= 0 || partner >= 0);
      if (!real) continue;
      const int first = __ffs(real) - 1;
      position_ += first * p_.clusters;
      own = __shfl_sync(cuda::kAllLanes, own, first);
      Work work = place(p_.raster.at(position_), own < 0 ? 0 : p_.args.rows, max(own, 0));
      work.shares_weights = own == __shfl_sync(cuda::kAllLanes, partner, first);
      int end = 0;
#pragma unroll
      for (int row = 0; row < kBlock; row += kLanes) {
        if (row + lane < work.tokens && routing(work.token + row + lane) >= 0) end = row + lane + 1;
      }
      work.tokens = __reduce_max_sync(cuda::kAllLanes, end);
      return work;
    }
    return none();
  }

  // Masked tiles are numbered group after group, and only real ones count. The lanes hold 32
  // groups at a time.
  __device__ int rows_of(int first_group) const {
    const int group = first_group + cuda::lane_index();
    const int count = group < p_.args.problem.groups ? routing(group) : 0;
    return max(min(count, static_cast<int>(p_.args.rows)), 0);
  }

  __device__ cuda::Raster raster_of(int rows) const {
    const int tiles_m = p_.cluster.m == 1 ? ceil_div(rows, kTokens) : ceil_div(rows, 2 * kTokens);
    return {tiles_m, p_.raster.tiles_n, p_.raster.band};
  }

  __device__ void hold_groups(int first_group, int tiles_before) {
    first_group_ = first_group;
    rows_ = rows_of(first_group);
    end_ = raster_of(rows_).count();
#pragma unroll
    for (int step = 1; step < kLanes; step *= 2) {
      const int below = __shfl_up_sync(cuda::kAllLanes, end_, step);
      if (cuda::lane_index() >= step) end_ += below;
    }
    end_ += tiles_before;
  }

  __device__ int tiles_held() const { return __shfl_sync(cuda::kAllLanes, end_, kLanes - 1); }

  __device__ void count_masked_tiles() {
    hold_groups(0, 0);
    // Else the bound for full groups will do.
    if constexpr (!kHasHalves) {
      tiles_ *= p_.args.problem.groups;
      return;
    }
    int others = 0;
    for (int first = kLanes; first < p_.args.problem.groups; first += kLanes) {
      others += raster_of(rows_of(first)).count();
    }
    tiles_ = tiles_held() + __reduce_add_sync(cuda::kAllLanes, others);
  }

  __device__ Work masked(int index) {
    unsigned beyond;
    while (!(beyond = __ballot_sync(cuda::kAllLanes, index < end_))) {
      if (first_group_ + kLanes >= p_.args.problem.groups) return none();
      hold_groups(first_group_ + kLanes, tiles_held());
    }
    const int lane = __ffs(beyond) - 1;
    const int rows = __shfl_sync(cuda::kAllLanes, rows_, lane);
    const cuda::Raster raster = raster_of(rows);
    const int begin = __shfl_sync(cuda::kAllLanes, end_, lane) - raster.count();
    return place(raster.at(index - begin), rows, first_group_ + lane);
  }

  const Params& p_;
  int rank_m_, rank_n_;
  int position_;
  int tiles_ = p_.raster.count();
  int first_group_ = 0, rows_ = 0, end_ = 0;  // Masked: this lane's group, and its last tile + 1.
};

}  // namespace paddle_tune::fp8_block
