// The contiguous layout's scheduler. A tile is 128 rows, and belongs to the expert of its first.
#pragma once

#include "gemm/scheduler/dense.cuh"

namespace paddle_tune::gemm {

template <class T>
class ContiguousScheduler : TileWalk<T> {
 public:
  static constexpr bool kReadsRouting = true;

  __device__ ContiguousScheduler(const TileSpace& space, CtaPlace place)
      : TileWalk<T>(space, place) {}

  // Each lane looks at one of the next positions, so a long tail of padding costs one load.
  __device__ Work next() {
    const TileSpace& space = this->space_;
    int& position = this->position_;
    for (; position < space.raster.count(); position += cuda::kWarpSize * space.clusters) {
      const int mine = position + cuda::lane_index() * space.clusters;
      int own = -1, partner = -1;
      if (mine < space.raster.count()) {
        const int tile_row = space.raster.at(mine).m * space.cluster.m + this->place_.rank_m;
        const int partner_row = tile_row ^ (space.cluster.m - 1);
        own = index_at(tile_row * kContiguousRows);
        partner = index_at(partner_row * kContiguousRows);
        own = expert_of(tile_row, own), partner = expert_of(partner_row, partner);
      }
      const unsigned real = __ballot_sync(cuda::kAllLanes, own >= 0 || partner >= 0);
      if (!real) continue;
      const int first = __ffs(real) - 1;
      position += first * space.clusters;
      own = __shfl_sync(cuda::kAllLanes, own, first);
      Work work =
          this->work_at(space.raster, position, own < 0 ? 0 : space.routing.rows, max(own, 0));
      work.shares_weights = own == __shfl_sync(cuda::kAllLanes, partner, first);
      work.tokens = rows_before_padding(work);
      position += space.clusters;
      return work;
    }
    return no_work();
  }

  // -1 if this CTA met an expert that does not exist: see fill_after_tiles.
  __device__ int routed_end() const {
    return __any_sync(cuda::kAllLanes, met_bad_expert_) ? -1 : this->space_.routing.rows;
  }

 private:
  bool met_bad_expert_ = false;

  // Past the last row it reads that one again, so that no branch keeps loads from overlapping.
  __device__ int index_at(unsigned row) const {
    const Routing& routing = this->space_.routing;
    return routing_value(routing, min(row, routing.rows - 1));
  }

  // -1 for padding, and for an expert that does not exist.
  __device__ int expert_of(int tile_row, int index) {
    const Routing& routing = this->space_.routing;
    if (tile_row >= ceil_div(routing.rows, kContiguousRows)) return -1;
    met_bad_expert_ |= index < -1 || index >= routing.experts;
    return index >= 0 && index < routing.experts ? index : -1;
  }

  __device__ int rows_before_padding(const Work& work) const {
    constexpr int kLoads = kContiguousRows / cuda::kWarpSize;
    const int lane = cuda::lane_index();
    int indices[kLoads], end = 0;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) indices[i] = index_at(work.token + i * cuda::kWarpSize + lane);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int row = i * cuda::kWarpSize + lane;
      if (row < work.tokens && indices[i] >= 0) end = row + 1;
    }
    return __reduce_max_sync(cuda::kAllLanes, end);
  }
};

}  // namespace paddle_tune::gemm
