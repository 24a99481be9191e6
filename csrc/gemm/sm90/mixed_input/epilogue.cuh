// The Hopper kernel's ways from a tile's totals to the output.
#pragma once

#include "gemm/sm90/epilogue/split_k.cuh"
#include "gemm/sm90/epilogue/tma_store.cuh"
#include "gemm/sm90/mixed_input/stage.cuh"

namespace paddle_tune::fp8int4 {

template <class S>
class Epilogue {
 public:
  __device__ Epilogue(const Block& block, const Consumer<S>& me)
      : block_(block),
        me_(me),
        out_(block.p.output),
        boxes_(block.shared + block.p.shared.results, me.group_n, warpgroup_barrier()) {}

  // Starts copying the tile's scales and bias to shared memory, so that their latency hides behind
  // the main loop at no cost in registers.
  __device__ void fetch_vectors(TileOrigin origin) const {
    if (me_.group_k > 0) return;
    if (out_.channel_scale) fetch_channels(scales(), out_.channel_scale, out_.scale_dtype, origin);
    if (out_.bias) fetch_channels(biases(), out_.bias, out_.bias_dtype, origin);
    if (!out_.x_scale) return;
    for (int i = thread_in_warpgroup(); i < S::kTokens; i += cuda::kWarpgroupSize) {
      cuda::copy_async<4>(x_scales() + 4 * i, out_.x_scale + min(origin.token + i, out_.m - 1));
    }
  }

  __device__ void store(Totals<S>& totals, TileOrigin origin) {
    cuda::commit_async_copies();
    cuda::wait_for_async_copies<0>();
    if constexpr (S::kCanSplit) {
      if (S::kGroupsK > 1 || block_.p.cluster.k > 1) return store_split(totals, origin);
    }
    boxes_.begin();  // Its barrier also makes the vectors visible.
    if (out_.x_scale) apply_x_scale(totals);
    if constexpr (S::kNarrow) {
      store_directly(totals, origin);
    } else {
      store_boxes(totals, origin);
    }
  }

  __device__ void finish() const {
    if constexpr (!S::kNarrow) boxes_.finish();
  }

 private:
  using Boxes = cuda::BoxStore<S::kBoxTokens, S::kBoxes, S::kBoxBuffers>;
  static constexpr int kConsumerBarrier = 1;
  static constexpr int kConsumerThreads = S::kConsumerWarps * cuda::kWarpSize;

  __device__ int thread_in_warpgroup() const {
    return me_.warp % cuda::kWarpgroupWarps * cuda::kWarpSize + cuda::lane_index();
  }
  __device__ int warpgroup_barrier() const { return kConsumerBarrier + 1 + me_.group_n; }
  __device__ uint32_t scales() const { return block_.shared + block_.p.shared.vectors; }
  __device__ uint32_t biases() const { return scales() + 4 * S::kChannels; }
  __device__ uint32_t x_scales() const {
    return biases() + 4 * (S::kChannels + me_.group_n * S::kTokens);
  }

  __device__ void fetch_channels(uint32_t to, const void* from, DType dtype,
                                 TileOrigin origin) const {
    constexpr int kGroupChannels = S::kChannels / S::kGroupsN;
    const int bytes = size_of(dtype);
    const int within = thread_in_warpgroup() * (dtype == DType::kFloat32 ? 4 : 8);
    const int channel = me_.group_n * kGroupChannels + within;
    if (within >= kGroupChannels) return;
    const int64_t source = min(origin.channel + channel, out_.n - 16 / bytes);
    cuda::copy_async<16>(to + channel * bytes, static_cast<const char*>(from) + source * bytes);
  }

  __device__ ChannelTerms terms(int channel) const {
    float2 scale = {1, 1}, bias = {0, 0};
    if (S::kGroupsize == 0 && out_.channel_scale) {
      scale = cuda::load_shared_pair(scales(), channel, out_.scale_dtype);
    }
    if (out_.bias) bias = cuda::load_shared_pair(biases(), channel, out_.bias_dtype);
    return {{scale.x * out_.factor, scale.y * out_.factor}, bias};
  }

  __device__ float2 x_scale(int token) const {
    return cuda::load_shared_float2(x_scales() + 4 * token);
  }

  __device__ void apply_x_scale(Totals<S>& totals) const {
#pragma unroll
    for (int chunk = 0; chunk < S::kChunks; ++chunk) {
      const float2 factors = x_scale(chunk * kChunkTokens + lane_token());
#pragma unroll
      for (auto& sums : totals) {
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[4 * chunk + i] *= i % 2 ? factors.y : factors.x;
      }
    }
  }

  __device__ void store_directly(const Totals<S>& totals, TileOrigin origin) const {
#pragma unroll
    for (int b = 0; b < S::kBlocks; ++b) {
      const ChannelTerms channel_terms = terms(me_.channel(b));
#pragma unroll
      for (int chunk = 0; chunk < S::kChunks; ++chunk) {
        store_chunk(out_, origin.token + chunk * kChunkTokens + lane_token(),
                    origin.channel + me_.channel(b), cuda::chunk_of(totals[b], chunk),
                    channel_terms);
      }
    }
    // The next tile's vectors must not land while these are read.
    if constexpr (S::kPersists) cuda::named_barrier(warpgroup_barrier(), cuda::kWarpgroupSize);
  }

  __device__ void store_boxes(const Totals<S>& totals, TileOrigin origin) {
    const int byte = me_.channel(0) % cuda::kWgmmaRows * 2;
    const auto place_of = [&](int box) {
      const int b = box * S::kBoxTokens / S::kTokens;
      return cuda::Coordinates{origin.channel + (me_.group_n * S::kBlocks + b) * cuda::kWgmmaRows,
                               origin.token + box * S::kBoxTokens % S::kTokens};
    };
#pragma unroll
    for (int b = 0; b < S::kBlocks; ++b) {
      const ChannelTerms channel_terms = terms(me_.channel(b));
#pragma unroll
      for (int token = 0; token < S::kTokens; token += S::kBoxTokens) {
        const int box = (b * S::kTokens + token) / S::kBoxTokens;
        const uint32_t first = boxes_.address(box, lane_token(), byte);
        const uint32_t second = boxes_.address(box, lane_token() + 1, byte);
#pragma unroll
        for (int row = 0; row < S::kBoxTokens; row += kChunkTokens) {
          const float4 sums = cuda::chunk_of(totals[b], (token + row) / kChunkTokens);
          const int offset = row * cuda::kSwizzleBytes;
          cuda::store_shared(first + offset, channel_terms.apply(sums.x, sums.z, out_.dtype));
          cuda::store_shared(second + offset, channel_terms.apply(sums.y, sums.w, out_.dtype));
        }
        boxes_.send(box, block_.p.out, place_of);
      }
    }
  }

  __device__ void store_split(const Totals<S>& totals, TileOrigin origin) const {
    const WgmmaParams& p = block_.p;
    const cuda::SplitSum<S::kChannels / kAtomSize, S::kChunks, S::kGroupsK, S::kConsumerWarps>
        split{block_, block_.shared + p.shared.results, block_.barriers().split(), p.split_run};
    if (threadIdx.x == 0 && p.cluster.k > 1) split.expect();
    if (block_.meets_before_split_sum()) {
      cuda::relaxed_cluster_barrier();
    } else if (p.shared.results == 0) {
      cuda::named_barrier(kConsumerBarrier, kConsumerThreads);
    }
#pragma unroll
    for (int b = 0; b < S::kBlocks; ++b) split.send(me_.group_k, me_.strip(b), totals[b]);
    cuda::named_barrier(kConsumerBarrier, kConsumerThreads);
    const int channel = split.strip_received(me_.warp) * kAtomSize + cuda::lane_index() % 8 * 2;
    const ChannelTerms channel_terms = terms(channel);
    split.receive(me_.warp, out_.m - origin.token, [&](int token, float4 sums) {
      if (out_.x_scale) sums = scale_tokens(sums, x_scale(token));
      store_chunk(out_, origin.token + token, origin.channel + channel, sums, channel_terms);
    });
  }

  const Block& block_;
  const Consumer<S>& me_;
  const Output& out_;
  Boxes boxes_;
};

}  // namespace paddle_tune::fp8int4
