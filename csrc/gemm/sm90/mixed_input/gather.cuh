// Copies a tile's rows of x from where its tokens lie, which Hopper's TMA cannot do. Eight lanes
// copy 128 bytes of a row, into the swizzled layout that TMA would have made.
//
// Beside running wgmmas an instruction takes about eight clocks, so a lane holds its rows' tokens
// in registers, and a copy is one multiply-add and the cp.async.
#pragma once

#include "gemm/sm90/mixed_input/cta.cuh"

namespace paddle_tune::gemm::mixed_input {

// By kWarps whole warps, whose lanes each arrive once on a stage's `full` barrier.
template <class S>
class Gather {
 public:
  // A narrow tile's producer has time for it. A wide one's warpgroup has two warps to spare.
  static constexpr int kWarps = S::kNarrow ? 1 : 2;

  // `sources` is in shared memory, and has the token of each row. Rows past the last repeat it,
  // which costs less than a test at every copy.
  __device__ void begin(const Cta& cta, int warp, uint32_t sources, int rows, int k_stage) {
    const unsigned lane = cuda::lane_index(), piece = lane % kRowLanes;
    const int row = warp * (kStepRows / kWarps) + lane / kRowLanes;
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      tokens_[i] = cuda::load_shared(sources + 4 * min(i * kStepRows + row, rows - 1));
    }
    const unsigned byte = k_stage * S::kStageK + piece * kPieceBytes;
    from_ = cta.p.fused.x + byte;
    bytes_left_ = cta.p.fused.x_row_bytes - byte;
    to_ = row * cuda::kSwizzleBytes + (piece ^ row) * kPieceBytes;
  }

  // Starts to copy the next stage of K.
  __device__ void load(const Cta& cta, int rows, uint32_t stage, uint32_t full) {
    const uint32_t to[] = {stage + to_, stage + (to_ ^ kStepRows % 8 * kPieceBytes)};
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      if (i > 0 && i % kStepsATest == 0 && i * kStepRows >= rows) break;
      const char* const from = cuda::row_address(from_, tokens_[i], cta.p.fused.x_row_bytes);
#pragma unroll
      for (int k = 0; k < S::kStageK; k += cuda::kSwizzleBytes) {
        cuda::copy_async_if(true, to[i % 2] + k * S::kTokens + i * kStepRows * cuda::kSwizzleBytes,
                            from + k, k < bytes_left_);
      }
    }
    cuda::arrive_after_async_copies(full);
    from_ += S::kStageK;
    bytes_left_ -= S::kStageK;
  }

 private:
  static constexpr int kPieceBytes = 16, kRowLanes = cuda::kSwizzleBytes / kPieceBytes;
  static constexpr int kStepRows = kWarps * cuda::kWarpSize / kRowLanes;
  static constexpr int kSteps = S::kTokens / kStepRows;
  static constexpr int kStepsATest = S::kNarrow ? 1 : kSteps / 2;

  uint32_t tokens_[kSteps], to_;
  const char* from_;
  int bytes_left_;  // Of a row, from `from_` on.
};

}  // namespace paddle_tune::gemm::mixed_input
