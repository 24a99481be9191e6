// Finds a block's tiles in all three layouts. Routing is read here, on the device, and nowhere
// else: an index or a count out of range yields no work or less work.
#pragma once

#include "cuda/hopper.cuh"
#include "fp8_block/gpu/tiles.h"

namespace paddle_tune::fp8_block {

struct alignas(16) Work {
  int token, channel;
  int tokens;  // The real ones, which come first; negative once there is no more work.
  int group;
};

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

  __device__ static Work none() { return {0, 0, -1, 0}; }

  __device__ Work place(cuda::TileIndex tile, int rows, int group) const {
    const int token = (tile.m * p_.cluster.m + rank_m_) * kTokens;
    return {token, (tile.n * p_.cluster.n + rank_n_) * kChannels,
            max(min(rows - token, kTokens), 0), group};
  }

  __device__ Work dense() const {
    if (position_ >= p_.raster.count()) return none();
    return place(p_.raster.at(position_), p_.args.rows, 0);
  }

  // Each lane looks at one of the next positions, so a long tail of padding costs one load.
  __device__ Work contiguous() {
    const int32_t* experts = p_.args.routing;
    const int lane = cuda::lane_index(), rows = p_.args.rows;
    for (; position_ < p_.raster.count(); position_ += kLanes * p_.clusters) {
      const int mine = position_ + lane * p_.clusters;
      const int expert = mine < p_.raster.count() ? experts[p_.raster.at(mine).m * kBlock] : -1;
      const unsigned real =
          __ballot_sync(cuda::kAllLanes, expert >= 0 && expert < p_.args.problem.groups);
      if (!real) continue;
      const int first = __ffs(real) - 1;
      position_ += first * p_.clusters;
      Work work = place(p_.raster.at(position_), rows, __shfl_sync(cuda::kAllLanes, expert, first));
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
