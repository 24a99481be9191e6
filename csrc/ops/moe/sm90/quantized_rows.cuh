// A CTA rounds its rows of x to e4m3 for itself, as ops/quantize_fp8/problem.h says. It keeps them
// in shared memory as float16, in the order that fp8_loops.cuh needs.
#pragma once

#include "ops/moe/sm90/fp8_loops.cuh"
#include "ops/moe/sm90/params.h"
#include "ops/quantize_fp8/gpu/rows.cuh"

namespace paddle_tune::moe::few_tokens {

// By all threads of the CTA, which are dealt to the rows in a power of two. A thread takes pieces
// of 8 values, and holds a batch of them between finding the scale and applying it.
template <bool kFromFloat32>
class QuantizedRows {
  static constexpr int kValues = 8, kBatch = 4;
  struct Piece {
    uint4 bits[kFromFloat32 ? 2 : 1];
  };

 public:
  // source_of(row) is its row of p.x, or negative if it has none. This only starts the loads.
  template <class SourceOf>
  __device__ QuantizedRows(const Params& p, int rows, SourceOf source_of) : p_(p) {
    shift_ = __clz(rows - 1) - __clz(blockDim.x) - 1;
    const int source = source_of(row());
    pieces_ = source < 0 ? 0 : p.k / unsigned{kValues};
    first_ = source * pieces_;
    load(last_batch());
  }

  // Ends with a barrier.
  __device__ void finish(char* shared) {
    if constexpr (kFromFloat32) {
      finish_from<DType::kFloat32>(shared);
    } else if (p_.x_dtype == DType::kFloat16) {
      finish_from<DType::kFloat16>(shared);
    } else {
      finish_from<DType::kBFloat16>(shared);
    }
    __syncthreads();
  }

 private:
  __device__ int row() const { return threadIdx.x >> shift_; }
  __device__ unsigned own() const { return threadIdx.x - (row() << shift_); }
  __device__ int padded_pieces() const { return p_.x_pitch / (2u * kValues); }
  // A batch goes by the piece that the row's first thread begins it with.
  __device__ int batch_step() const { return kBatch << shift_; }
  __device__ int last_batch() const { return (padded_pieces() - 1) & -batch_step(); }

  template <class Use>
  __device__ void for_each_piece(int batch, Use use) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (i > 0 && batch + (i << shift_) >= padded_pieces()) break;
      use(i, batch + (i << shift_));
    }
  }

  // Through L1, since a multiprocessor's CTAs read the same rows. All past K is zero.
  __device__ void load(int batch) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const unsigned piece = own() + batch + (i << shift_);
      const Piece* const from = reinterpret_cast<const Piece*>(p_.x) + (first_ + piece);
      held_[i] = piece < pieces_ ? *from : Piece{};
    }
  }

  template <DType kDType>
  __device__ float2 pair(int piece, int i) const {
    if constexpr (kFromFloat32) return reinterpret_cast<const float2*>(held_ + piece)[i];
    return cuda::unpack_pair(reinterpret_cast<const uint32_t*>(held_ + piece)[i], kDType);
  }

  // Each of these maxima passes over a NaN.
  template <DType kDType>
  __device__ float2 largest_pair(int piece) const {
    if constexpr (kFromFloat32) {
      const auto larger = [&](int i) {
        return fmaxf(fabsf(pair<kDType>(piece, i).x), fabsf(pair<kDType>(piece, i).y));
      };
      return {fmaxf(larger(0), larger(1)), fmaxf(larger(2), larger(3))};
    } else {
      using Pair = std::conditional_t<kDType == DType::kFloat16, __half2, __nv_bfloat162>;
      const Pair* const pairs = reinterpret_cast<const Pair*>(held_ + piece);
      const Pair largest = __hmax2(__hmax2(__habs2(pairs[0]), __habs2(pairs[1])),
                                   __hmax2(__habs2(pairs[2]), __habs2(pairs[3])));
      return cuda::unpack_pair(reinterpret_cast<const uint32_t&>(largest), kDType);
    }
  }

  // Floats that are not negative have the order of their bits.
  __device__ float largest_of_row(float value, unsigned* of_warps) const {
    const int threads = 1 << shift_, warps = threads / cuda::kWarpSize;
    if (warps == 0) {
#pragma unroll 1
      for (int step = 1; step < threads; step *= 2) {
        value = fmaxf(value, __shfl_xor_sync(cuda::kAllLanes, value, step));
      }
      return value;
    }
    const unsigned bits = __reduce_max_sync(cuda::kAllLanes, __float_as_uint(value));
    if (warps == 1) return __uint_as_float(bits);
    if (cuda::lane_index() == 0) of_warps[threadIdx.x / cuda::kWarpSize] = bits;
    __syncthreads();
    const unsigned other = of_warps[row() * warps + (threadIdx.x & (warps - 1))];
    return __uint_as_float(__reduce_max_sync(cuda::kAllLanes, other));
  }

  template <DType kDType>
  __device__ void finish_from(char* shared) {
    float largest = 0;
#pragma unroll 1
    for (int batch = last_batch();; load(batch -= batch_step())) {
      for_each_piece(batch, [&](int i, int) {
        const float2 two = largest_pair<kDType>(i);
        largest = fmaxf(largest, fmaxf(two.x, two.y));
      });
      if (batch == 0) break;
    }
    float* const scales = reinterpret_cast<float*>(shared + p_.row_scales_offset);
    largest = largest_of_row(largest, reinterpret_cast<unsigned*>(scales + kMostChoices));
    if (pieces_ == 0) return;
    const float scale = quantize_fp8::scale_of(largest), inverse = 1 / scale;
    if (own() == 0) scales[row()] = scale;

    const auto rounded = [&](float first, float second) {
      return float16_pair(quantize_fp8::two_e4m3({first * inverse, second * inverse}));
    };
    char* const to = shared + p_.x_offset + row() * p_.x_pitch + own() / 2 * 32 + own() % 2 * 8;
#pragma unroll 1
    for (int batch = 0;; load(batch += batch_step())) {
      for_each_piece(batch, [&](int i, int at) {
        const float2 a = pair<kDType>(i, 0), b = pair<kDType>(i, 1);
        const float2 c = pair<kDType>(i, 2), d = pair<kDType>(i, 3);
        if (at + own() >= padded_pieces()) return;
        uint2* const atom = reinterpret_cast<uint2*>(to + 2 * kValues * at);
        atom[0] = {rounded(a.x, b.x), rounded(c.x, d.x)};
        atom[2] = {rounded(a.y, b.y), rounded(c.y, d.y)};
      });
      if (batch == last_batch()) break;
    }
  }

  const Params& p_;
  int shift_;                // The logarithm of a row's threads.
  unsigned pieces_, first_;  // Of the row, and its first among all of p.x.
  Piece held_[kBatch];
};

}  // namespace paddle_tune::moe::few_tokens
