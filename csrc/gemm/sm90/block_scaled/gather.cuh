// Gathers a tile's rows of x, which Hopper's TMA cannot do. Three warps share the rows, so that
// each delays the consumer warps beside it about equally. K is whole stages, and is not split.
#pragma once

#include "gemm/sm90/block_scaled/cta.cuh"

namespace paddle_tune::gemm::block_scaled {

// One warp's rows of a tile, from kFirst to kEnd. Eight lanes copy a row of a stage.
template <class B, int kFirst, int kEnd>
class GatheredRows {
 public:
  // Does nothing in a kernel that does not gather.
  __device__ GatheredRows(const B& cta, const Work& work)
      : cta_(cta), has_rows_(work.tokens > kFirst) {
    if constexpr (B::kGathers) {
      const int lane = cuda::lane_index(), piece = lane % kRowLanes, row = lane / kRowLanes;
      from_ = static_cast<const char*>(cta.p.args.lhs) + piece * kPieceBytes;
      to_ = row * kBlock + (piece ^ row) * kPieceBytes;
      // Rows past the last repeat it, which costs less than a test at every copy.
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        const int real = min(kFirst + i * kCopyRows + row, work.tokens - 1);
        sources_[i] = cuda::load_past_l1_if(has_rows_, cta.p.args.sources + (work.token + real));
      }
    }
  }

  // Starts to copy the next 128 of K, swizzled as TMA would.
  __device__ void copy_next(int stage) {
    if (!has_rows_) return;
    const uint32_t k = cta_.p.args.problem.k;
    // The swizzle repeats after eight rows, which are two copies.
    const uint32_t to[] = {cta_.x(stage) + to_, cta_.x(stage) + (to_ ^ kCopyRows * kPieceBytes)};
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      cuda::copy_async<kPieceBytes>(to[i % 2] + (kFirst + i * kCopyRows) * kBlock,
                                    cuda::row_address(from_, sources_[i], k));
    }
    from_ += kBlock;
  }

 private:
  static constexpr int kPieceBytes = 16, kRowLanes = kBlock / kPieceBytes;
  static constexpr int kCopyRows = cuda::kWarpSize / kRowLanes;
  static constexpr int kCopies = (kEnd - kFirst) / kCopyRows;
  static_assert(kFirst % 8 == 0 && kEnd % 8 == 0);

  const B& cta_;
  bool has_rows_;
  const char* from_;
  uint32_t to_, sources_[kCopies];
};

template <class B>
using SpareWarpRows = GatheredRows<B, 0, 56>;
template <class B>
using OperandWarpRows = GatheredRows<B, 56, 96>;
template <class B>
using ScaleWarpRows = GatheredRows<B, 96, 128>;

// The warp that has nothing else to do.
template <class B>
__device__ __forceinline__ void gather_rows(const B& cta) {
  cuda::Pipeline pipeline = cta.pipeline();
  WorkQueue queue = cta.work_queue();
  Work work = queue.pop();
  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();
  for (; work.tokens >= 0; work = queue.pop()) {
    SpareWarpRows<B> rows(cta, work);
#pragma unroll 1
    for (int left = cta.p.k_stages.each; left > 0; --left, pipeline.advance()) {
      pipeline.wait_until_empty();
      rows.copy_next(pipeline.stage());
      cuda::arrive_after_async_copies(pipeline.full());
    }
  }
  cuda::finish_async_copies();
}

}  // namespace paddle_tune::gemm::block_scaled
