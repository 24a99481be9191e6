// The dense scheduler, and the steps that the others share with it.
//
// A scheduler is used by one whole warp. Its next() gives the CTA's tiles in turn, and then
// no_work(). Its parameter T has:
//   kTokens, kChannels  the tile;
//   kTokenStep          rows are dealt evenly to a matrix's tiles, in multiples of this;
//   kSharesWeights      whether a cluster can have two tiles along M;
//   kHasHalves          whether a last wave of few tiles may go out as twice as many half tiles.
#pragma once

#include <climits>

#include "cuda/ptx.cuh"
#include "gemm/scheduler/work.h"

namespace paddle_tune::gemm {

__device__ __forceinline__ Work no_work() { return {0, 0, 0, -1}; }

// Past L1, which may hold what a prefetch read before the previous kernel had written it. An
// int64 value that is negative or beyond 32 bits comes out as INT_MIN.
__device__ __forceinline__ int routing_value(const Routing& routing, int index) {
  const int* const address = routing.values + index * routing.stride;
  const int low = cuda::load_past_l1(address);
  return cuda::load_past_l1_if(routing.stride > 1, address + 1) ? INT_MIN : low;
}

template <class T>
class TileWalk {
 protected:
  __device__ TileWalk(const TileSpace& space, CtaPlace place)
      : space_(space), place_(place), position_(place.cluster) {}

  // Tile `index` of a matrix with this many rows.
  __device__ Work work_at(const cuda::Raster& raster, int index, int rows, int expert) const {
    const cuda::TileIndex tile = raster.at(index);
    int token = (tile.m * space_.cluster.m + place_.rank_m) * T::kTokens, share = T::kTokens;
    if constexpr (T::kTokenStep < T::kTokens) {
      if (raster.tiles_m > 1) {
        const auto steps = cuda::Shares::of(ceil_div(rows, T::kTokenStep), raster.tiles_m);
        token = steps.first(tile.m) * T::kTokenStep;
        share = steps.count(tile.m) * T::kTokenStep;
      }
    }
    const int16_t tokens = max(min(rows - token, share), 0);
    return {token, (tile.n * space_.cluster.n + place_.rank_n) * T::kChannels, expert, tokens};
  }

  // Takes the next of `tiles` tiles, which find(index) describes.
  template <class Find>
  __device__ Work take(int tiles, Find find) {
    const int wave = position_ - place_.cluster;
    const bool in_halves = T::kHasHalves && 2 * (tiles - wave) <= space_.clusters;
    const int index = in_halves ? wave + place_.cluster / 2 : position_;
    position_ += space_.clusters;
    if (index >= tiles) return no_work();
    Work work = find(index);
    work.is_half = in_halves;
    if (in_halves) work.channel += place_.cluster % 2 * T::kChannels / 2;
    return work;
  }

  const TileSpace& space_;
  CtaPlace place_;
  int position_;
};

template <class T>
class DenseScheduler : TileWalk<T> {
 public:
  static constexpr bool kReadsRouting = false;

  __device__ DenseScheduler(const TileSpace& space, CtaPlace place) : TileWalk<T>(space, place) {}

  __device__ Work next() {
    return this->take(this->space_.raster.count(), [&](int index) { return at(index); });
  }

  __device__ int routed_end() const { return this->space_.routing.rows; }

  // The same walk in fewer registers, for a kernel in which every warp finds its own tiles.
  __device__ bool is_done() const { return this->position_ >= this->space_.raster.count(); }
  __device__ Work current() const { return at(this->position_); }
  __device__ void advance() { this->position_ += this->space_.clusters; }

 private:
  __device__ Work at(int index) const {
    return this->work_at(this->space_.raster, index, this->space_.routing.rows, 0);
  }
};

}  // namespace paddle_tune::gemm
