// Sorts a few choices by expert inside the GEMM that multiplies them. Each CTA counts all experts'
// choices, which gives its scheduler the offsets, and looks up only its own tiles' members.
//
// No branch here depends on the lane. One that did would slow the scheduler's loop with checks for
// divergence.
#pragma once

#include "cuda/ptx.cuh"
#include "gemm/fusion.h"
#include "gemm/scheduler/work.h"

namespace paddle_tune::gemm {

struct Sort {
  const ExpertChoices& choices;
  const Routing& routing;
  uint32_t ends;  // In shared memory: each expert's count, and then the running totals.

  // These two are by the CTA's first `threads`, with a barrier after each.
  __device__ void clear(int threads) const {
#pragma unroll 1
    for (int first = 0; first < routing.experts; first += threads) {
      cuda::store_shared_if(first + threadIdx.x < routing.experts, end(first + threadIdx.x), 0);
    }
  }

  __device__ void count(int threads) const {
#pragma unroll 1
    for (int first = 0; first < routing.rows; first += kBatch * threads) {
      int experts[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) experts[i] = expert_of(first + i * threads + threadIdx.x);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int choice = first + i * threads + threadIdx.x;
        const bool has_row = experts[i] < routing.experts;
        cuda::increment_shared_if(has_row, end(experts[i]));
        cuda::store_if(blockIdx.x == 0 && !has_row && choice < routing.rows, choices.rows + choice,
                       ~0u);
      }
    }
  }

  // By one warp, of which each lane takes a run of experts.
  __device__ void add_up() const {
    constexpr int kRun = kWidestWindow / cuda::kWarpSize;
    int before = 0;
#pragma unroll 1
    for (int window = 0; window < routing.experts; window += kWidestWindow) {
      const int first = window + cuda::lane_index() * kRun;
      int totals[kRun], own = 0;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        totals[i] = own += cuda::load_shared_or(first + i < routing.experts, end(first + i), 0);
      }
      const int through = before + cuda::sum_up_to_lane(own);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const bool exists = first + i < routing.experts;
        cuda::store_shared_if(exists, end(first + i), through - own + totals[i]);
        cuda::store_if(exists && blockIdx.x == 0, choices.ends + first + i,
                       through - own + totals[i]);
      }
      before = __shfl_sync(cuda::kAllLanes, through, cuda::kWarpSize - 1);
    }
    __syncwarp();
  }

  // By one warp: writes the token of each of the tile's rows to `sources`, in shared memory.
  // `expert_row` is where the tile's expert begins.
  __device__ void find_members(const Work& work, int expert_row, bool writes_rows,
                               uint32_t sources) const {
    const int lane = cuda::lane_index();
    int found = expert_row - work.token;  // Negative while they are an earlier tile's.
#pragma unroll 1
    for (int first = 0; first < routing.rows; first += kBatch * cuda::kWarpSize) {
      // A lane takes neighbours, and rarely has more than one member among them.
      const int own_first = first + lane * kBatch;
      unsigned members = 0;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) members |= (expert_of(own_first + i) == work.expert) << i;
      const int through = found + cuda::sum_up_to_lane(__popc(members));
      found = __shfl_sync(cuda::kAllLanes, through, cuda::kWarpSize - 1);
#pragma unroll 1
      for (; __any_sync(cuda::kAllLanes, members); members &= members - 1) {
        const int row = through - __popc(members), choice = own_first + __ffs(members) - 1;
        const bool is_own = members && row >= 0 && row < work.tokens;
        const uint32_t token = __fdividef(choice + 0.5f, choices.top_k);  // Exact at these sizes.
        cuda::store_shared_if(is_own, sources + 4 * row, token);
        cuda::store_if(is_own && writes_rows, choices.rows + choice, work.token + row);
      }
    }
  }

 private:
  static constexpr int kBatch = 4;  // Loads in flight.

  __device__ uint32_t end(int expert) const { return ends + 4 * expert; }

  // `experts` itself if the choice has none, or is past the last.
  __device__ int expert_of(int choice) const {
    const int32_t* const id = choices.ids + min(choice, routing.rows - 1) * choices.id_stride;
    const unsigned low = id[0], high = choices.id_stride > 1 ? id[1] : 0;
    return high || choice >= routing.rows ? routing.experts : min(low, routing.experts);
  }
};

}  // namespace paddle_tune::gemm
