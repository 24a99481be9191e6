// Transforms and writes the results of two neighbouring channels, for one row after another.
#pragma once

#include "cuda/convert.cuh"
#include "gemm/epilogue/output.h"

namespace paddle_tune::gemm::mixed_input::sm80 {

class ChannelPair {
 public:
  ChannelPair() = default;

  __device__ ChannelPair(const Output& out, int expert, int channel) {
    const int64_t index = int64_t{expert} * out.n + channel;
#pragma unroll
    for (int term = 0; term < kChannelTerms; ++term) {
      const ChannelVector& vector = out.vectors[term];
      if (!vector.data) continue;
      const float2 pair = cuda::load_global_pair(vector.data, index, vector.dtype);
      even_.values[term] = pair.x, odd_.values[term] = pair.y;
    }
  }

  __device__ ChannelPair of_lane(int lane) const {
    const auto get = [&](float value) { return __shfl_sync(cuda::kAllLanes, value, lane); };
    ChannelPair pair;
#pragma unroll
    for (int term = 0; term < kChannelTerms; ++term) {
      pair.even_.values[term] = get(even_.values[term]);
      pair.odd_.values[term] = get(odd_.values[term]);
    }
    return pair;
  }

  template <class Element>
  __device__ void store_if(bool condition, Element* to, const Output& out, float2 sums,
                           float x_scale) const {
    const float even = transformed(out, sums.x, even_, x_scale),
                odd = transformed(out, sums.y, odd_, x_scale);
    if constexpr (sizeof(Element) == 4) {
      if (condition) *reinterpret_cast<float2*>(to) = {even, odd};
    } else {
      cuda::store_if(condition, to, cuda::pack_pair(even, odd, out.dtype));
    }
  }

 private:
  ChannelTerms even_, odd_;
};

// Calls use(elements) with a pointer to the output's float32 or 16-bit elements.
template <class Use>
__device__ __forceinline__ void with_elements(const Output& out, Use use) {
  if (out.dtype == DType::kFloat32) return use(static_cast<float*>(out.data));
  use(static_cast<uint16_t*>(out.data));
}

}  // namespace paddle_tune::gemm::mixed_input::sm80
