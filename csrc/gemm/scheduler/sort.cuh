// Sorts a few choices by expert inside the GEMM that multiplies them. Each CTA counts all experts'
// choices, which gives its scheduler the offsets, and looks up only its own tiles' members.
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
    for (int i = threadIdx.x; i < routing.experts; i += threads) cuda::store_shared(end(i), 0u);
  }

  __device__ void count(int threads) const {
    constexpr int kBatch = 4;  // Loads in flight.
#pragma unroll 1
    for (int first = threadIdx.x; first < routing.rows; first += kBatch * threads) {
      int experts[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) experts[i] = expert_of(first + i * threads);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (experts[i] < routing.experts) {
          cuda::increment_shared(end(experts[i]));
        } else if (blockIdx.x == 0 && first + i * threads < routing.rows) {
          choices.rows[first + i * threads] = -1;
        }
      }
    }
  }

  // By one warp, of which each lane takes a run of experts.
  __device__ void add_up() const {
    const int lane = cuda::lane_index(), run = ceil_div(routing.experts, cuda::kWarpSize);
    const int first = lane * run, last = min(first + run, routing.experts);
    int own = 0;
#pragma unroll 4
    for (int i = first; i < last; ++i) own += cuda::load_shared(end(i));
    int total = cuda::sum_up_to_lane(own) - own;
#pragma unroll 1
    for (int i = first; i < last; ++i) {
      total += cuda::load_shared(end(i));
      cuda::store_shared(end(i), static_cast<uint32_t>(total));
      if (blockIdx.x == 0) choices.ends[i] = total;
    }
    __syncwarp();
  }

  // By one warp: writes the token of each of the tile's rows to `sources`, in shared memory.
  // `expert_row` is where the tile's expert begins.
  __device__ void find_members(const Work& work, int expert_row, bool writes_rows,
                               uint32_t sources) const {
    constexpr int kBatch = 4;
    const int lane = cuda::lane_index();
    int found = expert_row - work.token;  // Negative while they are an earlier tile's.
#pragma unroll 1
    for (int first = lane; found < work.tokens && first - lane < routing.rows;
         first += kBatch * cuda::kWarpSize) {
      bool is_member[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        is_member[i] = expert_of(first + i * cuda::kWarpSize) == work.expert;
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const unsigned members = __ballot_sync(cuda::kAllLanes, is_member[i]);
        const int row = found + __popc(members & ((1u << lane) - 1));
        found += __popc(members);
        if (!is_member[i] || row < 0 || row >= work.tokens) continue;
        const int choice = first + i * cuda::kWarpSize;
        const uint32_t token = __fdividef(choice + 0.5f, choices.top_k);  // Exact at these sizes.
        cuda::store_shared(sources + 4 * row, token);
        if (writes_rows) choices.rows[choice] = work.token + row;
      }
    }
  }

 private:
  __device__ uint32_t end(int expert) const { return ends + 4 * expert; }

  // `experts` itself if the choice has none, or is past the last.
  __device__ int expert_of(int choice) const {
    const int32_t* const id = choices.ids + min(choice, routing.rows - 1) * choices.id_stride;
    const unsigned low = id[0], high = choices.id_stride > 1 ? id[1] : 0;
    return high || choice >= routing.rows ? routing.experts : min(low, routing.experts);
  }
};

}  // namespace paddle_tune::gemm
