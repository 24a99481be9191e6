// Copies a tile's rows of x from where its tokens lie, which Hopper's TMA cannot do. Threads copy
// 16 bytes each, into the swizzled layout that TMA would have made.
#pragma once

#include "gemm/sm90/mixed_input/cta.cuh"

namespace paddle_tune::gemm::mixed_input {

// By kWarps whole warps, whose lanes each arrive once on a stage's `full` barrier.
template <class S>
class Gather {
 public:
  // A narrow tile's producer has time for it. A wide one's warpgroup has two warps to spare.
  static constexpr int kWarps = S::kNarrow ? 1 : 2;
  // `sources` is read up to a multiple of this many rows, and must hold -1 past the tile's last.
  static constexpr int kRun = 4, kRowLanes = S::kStageK / 16;
  static constexpr int kStepRows = kRun * kWarps * cuda::kWarpSize / kRowLanes;
  static_assert(S::kTokens % kStepRows == 0);

  // `sources` is in shared memory, and has the token of each row.
  __device__ Gather(const Cta& cta, int warp, uint32_t sources, int tokens)
      : p_(cta.p), tokens_(tokens) {
    const int thread = warp * cuda::kWarpSize + cuda::lane_index();
    row_ = thread / kRowLanes * kRun;
    byte_ = thread % kRowLanes * 16;
    sources_ = sources + 4 * row_;
  }

  __device__ void load(int k_stage, uint32_t stage, uint32_t full) const {
    const unsigned byte = k_stage * S::kStageK + byte_, within = byte_ % cuda::kSwizzleBytes;
    const bool in_bounds = byte < p_.x_row_bytes;
    const char* const column = p_.x_rows + (in_bounds ? byte : 0);
    const uint32_t first = stage + (byte_ - within) * S::kTokens + row_ * cuda::kSwizzleBytes;
    // Steps that are whole periods of the swizzle differ only in an offset.
    constexpr int kUnrolled = kStepRows % 8 ? 1 : S::kTokens / kStepRows;
#pragma unroll kUnrolled
    for (int step = 0; step < S::kTokens; step += kStepRows) {
      if (step >= tokens_) break;
      const float4 run = cuda::load_shared_float4(sources_ + 4 * step);
      const float sources[kRun] = {run.x, run.y, run.z, run.w};
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const int token = __float_as_int(sources[i]);
        const unsigned phase = (static_cast<unsigned>(row_) + step % 8 + i) % 8;
        cuda::copy_async_if(
            token >= 0, first + (within ^ phase * 16) + (step + i) * cuda::kSwizzleBytes,
            column + uint64_t{static_cast<unsigned>(token)} * p_.x_row_bytes, in_bounds);
      }
    }
    cuda::arrive_after_async_copies(full);
  }

 private:
  const Params& p_;
  int tokens_;
  int row_, byte_;  // The lane's first row, and its piece of a stage.
  uint32_t sources_;
};

}  // namespace paddle_tune::gemm::mixed_input
