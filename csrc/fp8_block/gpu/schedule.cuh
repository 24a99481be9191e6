// Finds a block's tiles in all three layouts. Routing is read here, on the device, and nowhere
// else: an index or a count out of range yields no work or less work.
#pragma once

#include "fp8_block/gpu/work_queue.cuh"

namespace paddle_tune::fp8_block {

// Used by one whole warp. Its cluster takes every `clusters`th position of the raster.
template <int kTokens, int kChannels>
class Schedule {
 public:
  __device__ Schedule(const Params& p, int rank_m, int rank_n)
      : p_(p), rank_m_(rank_m), rank_n_(rank_n), position_(cuda::cluster_index()) {}

  __device__ Work next() {
    const Layout layout = p_.args.problem.layout;
    const Work work = layout == Layout::kDense    ? dense()
                      : layout == Layout::kMasked ? masked()
                                                  : contiguous();
    position_ += p_.clusters;
    return work;
  }

 private:
  static constexpr int kLanes = cuda::kWarpSize;

  __device__ static Work none() { return {0, 0, 0, -1, false}; }

  __device__ Work place(cuda::TileIndex tile, int rows, int group) const {
    const int token = (tile.m * p_.cluster.m + rank_m_) * kTokens;
    const int16_t tokens = max(min(rows - token, kTokens), 0);
    return {token, (tile.n * p_.cluster.n + rank_n_) * kChannels, group, tokens, true};
  }

  __device__ Work dense() const {
    if (position_ >= p_.raster.count()) return none();
    return place(p_.raster.at(position_), p_.args.rows, 0);
  }

  // The expert of a block of rows, or -1.
  __device__ int expert_of(int block) const {
    const int expert =
        block < ceil_div(p_.args.rows, kBlock) ? p_.args.routing[block * kBlock] : -1;
    return expert >= 0 && expert < p_.args.problem.groups ? expert : -1;
  }

  // Each lane looks at one of the next positions, so a long tail of padding costs one load.
  __device__ Work contiguous() {
    const int32_t* experts = p_.args.routing;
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
        if (row + lane < work.tokens && experts[work.token + row + lane] >= 0) end = row + lane + 1;
      }
      work.tokens = __reduce_max_sync(cuda::kAllLanes, end);
      return work;
    }
    return none();
  }

  // Positions count only real tiles, group after group; the lanes add up 32 groups at a time.
  __device__ Work masked() {
    const int lane = cuda::lane_index(), groups = p_.args.problem.groups;
    const int cluster_tokens = kTokens * p_.cluster.m;
    for (; first_group_ < groups; first_group_ += kLanes) {
      const int count = first_group_ + lane < groups ? p_.args.routing[first_group_ + lane] : 0;
      const int rows = max(min(count, static_cast<int>(p_.args.rows)), 0);
      int end = ceil_div(rows, cluster_tokens) * p_.raster.tiles_n;
#pragma unroll
      for (int step = 1; step < kLanes; step *= 2) {
        const int below = __shfl_up_sync(cuda::kAllLanes, end, step);
        if (lane >= step) end += below;
      }
      const unsigned beyond = __ballot_sync(cuda::kAllLanes, position_ < end);
      if (beyond) {
        const int found = __ffs(beyond) - 1;
        const int found_rows = __shfl_sync(cuda::kAllLanes, rows, found);
        const cuda::Raster raster{ceil_div(found_rows, cluster_tokens), p_.raster.tiles_n,
                                  p_.raster.band};
        const int begin = __shfl_sync(cuda::kAllLanes, end, found) - raster.count();
        return place(raster.at(position_ - begin), found_rows, first_group_ + found);
      }
      position_ -= __shfl_sync(cuda::kAllLanes, end, kLanes - 1);
    }
    return none();
  }

  const Params& p_;
  int rank_m_, rank_n_;
  int position_;  // Masked: from the first tile of first_group_.
  int first_group_ = 0;
};

}  // namespace paddle_tune::fp8_block
