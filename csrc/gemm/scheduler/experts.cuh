// The scheduler for layouts that give each expert's number of rows. Tiles are numbered expert after
// expert, and only real ones count, so an empty expert costs nothing.
//
// The warp holds a window of up to 256 experts, of which each lane has a run of up to eight. All
// their loads are in flight at once, so the first tile is one trip to L2 away.
#pragma once

#include <climits>

#include "gemm/scheduler/dense.cuh"

namespace paddle_tune::gemm {

template <class T>
class ExpertScheduler : TileWalk<T> {
 public:
  __device__ ExpertScheduler(const TileSpace& space, CtaPlace place)
      : TileWalk<T>(space, place),
        run_(min(ceil_div(space.routing.experts, cuda::kWarpSize), kLongestRun)) {
    hold(0, 0);
    if constexpr (T::kHasHalves) {
      while (!is_last_window()) hold_next();
      tiles_ = tile_rows_held() * space.raster.tiles_n;
      if (first_expert_ > 0) hold(0, 0);
    }
  }

  __device__ Work next() {
    return this->take(tiles_, [&](int index) { return find(index); });
  }

 private:
  static constexpr int kLongestRun = 8;

  __device__ const Routing& routing() const { return this->space_.routing; }
  __device__ int window() const { return run_ * cuda::kWarpSize; }
  __device__ bool is_last_window() const { return first_expert_ + window() >= routing().experts; }
  __device__ int tile_rows_held() const {
    return __shfl_sync(cuda::kAllLanes, end_, cuda::kWarpSize - 1);
  }
  __device__ void hold_next() { hold(first_expert_ + window(), tile_rows_held()); }

  // Rows of cluster tiles.
  __device__ int tile_rows(unsigned rows) const {
    const unsigned tiles = ceil_div(rows, T::kTokens);
    return (tiles + this->space_.cluster.m - 1) >> (this->space_.cluster.m - 1);
  }

  __device__ void hold(int first_expert, int tile_rows_before) {
    first_expert_ = first_expert;
    const int first = first_expert + cuda::lane_index() * run_;
#pragma unroll
    for (int i = 0; i < kLongestRun; ++i) {
      rows_[i] =
          i < run_ && first + i < routing().experts ? routing_value(routing(), first + i) : 0;
    }
    int own = 0;
#pragma unroll
    for (int i = 0; i < kLongestRun && i < run_; ++i) {
      rows_[i] = max(min(rows_[i], routing().rows), 0);
      own += tile_rows(rows_[i]);
    }
    end_ = own;
#pragma unroll
    for (int step = 1; step < cuda::kWarpSize; step *= 2) {
      const int below = __shfl_up_sync(cuda::kAllLanes, end_, step);
      if (cuda::lane_index() >= step) end_ += below;
    }
    end_ += tile_rows_before;
    begin_ = end_ - own;
  }

  __device__ Work find(unsigned index) {
    const cuda::Raster& whole = this->space_.raster;
    const int tile_row = index / whole.tiles_n;
    unsigned beyond;
    while (!(beyond = __ballot_sync(cuda::kAllLanes, tile_row < end_))) {
      if (is_last_window()) return no_work();
      hold_next();
    }
    // Every lane searches its own run, and the one that has the tile tells the others.
    int expert = 0, rows = 0, begin = 0, next_begin = begin_;
#pragma unroll
    for (int i = 0; i < kLongestRun && i < run_; ++i) {
      if (tile_row >= next_begin) expert = i, rows = rows_[i], begin = next_begin;
      next_begin += tile_rows(rows_[i]);
    }
    const int lane = __ffs(beyond) - 1;
    const auto found = [&](int value) { return __shfl_sync(cuda::kAllLanes, value, lane); };
    rows = found(rows);
    const cuda::Raster raster{tile_rows(rows), whole.tiles_n, whole.band};
    return this->work_at(raster.at(index - found(begin) * whole.tiles_n), rows,
                         first_expert_ + lane * run_ + found(expert));
  }

  int run_;
  int tiles_ = INT_MAX;  // Counted only for half tiles; find() notices the end by itself.
  int first_expert_;
  int rows_[kLongestRun];
  int begin_, end_;  // This lane's tile rows.
};

}  // namespace paddle_tune::gemm
