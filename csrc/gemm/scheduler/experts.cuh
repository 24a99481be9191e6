// The scheduler for the masked and offsets layouts. Tiles are numbered expert after expert, and
// only real ones count, so an empty expert costs nothing.
//
// The warp holds a window of experts, of which each lane has a run of kRun. All their loads are in
// flight at once, so with runs of 8 the first tile of 256 experts is one trip to L2 away.
//
// A bad count gives its expert no tiles. A bad offset gives none to its window or any later one.
// See unrouted.cuh for those rows.
#pragma once

#include "gemm/scheduler/dense.cuh"

namespace paddle_tune::gemm {

constexpr int kLongestRun = kWidestWindow / cuda::kWarpSize;

template <class T, int kRun>
class ExpertScheduler : TileWalk<T> {
 public:
  static constexpr bool kReadsRouting = true;

  // Unless 0, `shared_ends` holds the offsets in shared memory.
  __device__ ExpertScheduler(const TileSpace& space, CtaPlace place, uint32_t shared_ends = 0)
      : TileWalk<T>(space, place), shared_ends_(shared_ends) {
    restart();
    if constexpr (T::kHasHalves) {
      while (!is_last_window()) hold_next_window();
      tiles_ = tiles_held();
      if (first_expert_ > 0) restart();
    }
  }

  __device__ Work next() {
    return this->take(tiles_, [&](int index) { return find(index); });
  }

  // Once next() has given no_work(): where the rows that belong to experts end, or -1 if a value
  // was bad at any reading.
  __device__ int routed_end() const { return routed_end_; }

  // Offsets: the first row of the last tile's expert.
  __device__ int expert_row() const { return expert_row_; }

  // Forgets the routing that it has read, and the tiles that it has handed out.
  __device__ void restart() {
    this->position_ = this->place_.cluster;
    first_expert_ = -kWindow;
    end_ = 0;
  }

  // Whether the routing is still what the tiles so far were found in.
  __device__ bool is_current() const {
    if (first_expert_ > 0) return false;
    int values[kRun], first_row;
    read(values, first_row);
    bool same = first_row == first_row_;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      same &= !exists(i) || values[i] == first_row + rows_[i];
      if (has_offsets()) first_row += rows_[i];
    }
    return __all_sync(cuda::kAllLanes, same);
  }

 private:
  static constexpr int kWindow = kRun * cuda::kWarpSize;

  __device__ const Routing& routing() const { return this->space_.routing; }
  __device__ bool has_offsets() const { return routing().layout == RowLayout::kOffsets; }
  __device__ bool is_last_window() const { return first_expert_ + kWindow >= routing().experts; }
  __device__ int own_expert() const { return first_expert_ + cuda::lane_index() * kRun; }
  __device__ bool exists(int i) const { return own_expert() + i < routing().experts; }
  __device__ int tiles_held() const {
    return __shfl_sync(cuda::kAllLanes, end_, cuda::kWarpSize - 1);
  }

  __device__ cuda::Raster raster_of(unsigned rows) const {
    const TileSpace& space = this->space_;
    unsigned tiles_m = ceil_div(rows, T::kTokens);
    if (T::kSharesWeights && space.cluster.m > 1) tiles_m = ceil_div(tiles_m, 2);
    return {static_cast<int>(tiles_m), space.raster.tiles_n, space.raster.band};
  }

  // Past the last expert, it reads that one again.
  __device__ void read(int (&values)[kRun], int& first_row) const {
    const int first = own_expert(), last = routing().experts - 1;
    const int lowest = routing().starts_with_zero ? -1 : 0;
    const auto read_with = [&](auto value) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) values[i] = value(min(first + i, last));
      first_row = value(max(min(first - 1, last), lowest));
    };
    if (shared_ends_) {
      read_with([&](int expert) { return cuda::load_shared(shared_ends_ + 4 * expert); });
    } else {
      read_with([&](int expert) { return routing_value(routing(), expert); });
    }
    if (!has_offsets() || first - 1 < lowest) first_row = 0;
  }

  __device__ void hold_next_window() {
    const int tiles_before = tiles_held();
    first_expert_ += kWindow;
    read(rows_, first_row_);
    int own = 0, row = first_row_;
    bool any_is_bad = own_expert() == 0 && row != 0;
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const bool is_bad = rows_[i] < row || rows_[i] > routing().rows;
      any_is_bad |= is_bad;
      rows_[i] = exists(i) && !is_bad ? rows_[i] - row : 0;
      if (has_offsets()) row += rows_[i];
      own += raster_of(rows_[i]).count();
    }
    if (__any_sync(cuda::kAllLanes, any_is_bad)) {
      routed_end_ = -1;
      if (has_offsets()) own = 0, first_expert_ = routing().experts;
    } else if (has_offsets() && is_last_window() && routed_end_ >= 0) {
      routed_end_ = __shfl_sync(cuda::kAllLanes, row, cuda::kWarpSize - 1);
    }
    end_ = tiles_before + cuda::sum_up_to_lane(own);
    begin_ = end_ - own;
  }

  __device__ Work find(int index) {
    unsigned beyond;
    while (!(beyond = __ballot_sync(cuda::kAllLanes, index < end_))) {
      if (is_last_window()) return no_work();
      hold_next_window();
    }
    // Every lane searches its own run, and the one that has the tile tells the others.
    int expert = 0, rows = rows_[0], row = first_row_, within = index - begin_;
    bool is_later = true;
#pragma unroll
    for (int i = 1; i < kRun; ++i) {
      // Without branches or a chain of products: with little K, tiles wait for this search.
      const int tiles = raster_of(rows_[i - 1]).count();
      is_later &= within >= tiles;
      expert += is_later;
      within -= is_later ? tiles : 0;
      row += is_later ? rows_[i - 1] : 0;
      rows = is_later ? rows_[i] : rows;
    }
    const int lane = __ffs(beyond) - 1;
    const auto found = [&](int value) { return __shfl_sync(cuda::kAllLanes, value, lane); };
    rows = found(rows), within = found(within), row = found(row);
    const cuda::Raster raster = raster_of(rows);
    // Offsets that change while they are read can count more tiles than an int holds.
    if (static_cast<unsigned>(within) >= raster.count()) return no_work();
    Work work = this->work_at(raster, within, rows,
                              first_expert_ + lane * kRun + (kRun > 1 ? found(expert) : 0));
    if (has_offsets()) work.token += expert_row_ = row;
    return work;
  }

  uint32_t shared_ends_;
  int expert_row_ = 0;
  int tiles_ = INT_MAX;  // Counted only for half tiles; find() notices the end by itself.
  int first_expert_;     // Of the window.
  int routed_end_ = routing().rows;
  // Left unset, these would hold their registers through any loop that makes a scheduler.
  int rows_[kRun] = {};
  int first_row_ = 0;    // Offsets: where this lane's rows start.
  int begin_ = 0, end_;  // This lane's tiles.
};

// Calls use(scheduler) with the one for a masked or offsets layout.
template <class T, class Use>
__device__ __forceinline__ void with_expert_scheduler(const TileSpace& space, CtaPlace place,
                                                      Use use, uint32_t shared_ends = 0) {
  if (space.routing.experts <= cuda::kWarpSize)
    return use(ExpertScheduler<T, 1>(space, place, shared_ends));
  use(ExpertScheduler<T, kLongestRun>(space, place, shared_ends));
}

// Likewise, or for the dense layout.
template <class T, class Use>
__device__ __forceinline__ void with_scheduler(const TileSpace& space, CtaPlace place, Use use,
                                               uint32_t shared_ends = 0) {
  if (space.routing.layout == RowLayout::kDense) return use(DenseScheduler<T>(space, place));
  with_expert_scheduler<T>(space, place, use, shared_ends);
}

}  // namespace paddle_tune::gemm
