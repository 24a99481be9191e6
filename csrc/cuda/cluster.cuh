// A CTA's place in its cluster. Ranks run along N first, then M, then K.
#pragma once

#include "cuda/hopper.cuh"
#include "cuda/tiling.h"

namespace paddle_tune::cuda {

struct ClusterPlace {
  const ClusterShape& cluster;
  int rank_n, rank_m, rank_k;

  __device__ explicit ClusterPlace(const ClusterShape& shape)
      : cluster(shape),
        rank_n(cluster_rank() & (shape.n - 1)),
        rank_m(cluster_rank() >> log2(shape.n) & (shape.m - 1)),
        rank_k(cluster_rank() >> (log2(shape.n) + log2(shape.m))) {}

  // The CTAs that load for each other, this one among them.
  __device__ int sharers() const { return cluster.n * cluster.m; }

  // The rank of the CTA that has this tile and another part of K.
  __device__ int rank_with_k(int k) const { return (k * cluster.m + rank_m) * cluster.n + rank_n; }

  // CTAs along N share x and CTAs along M share weights. Each loads a slice of the tile's
  // `rows`, starting at slice_along_*, and multicasts it to ctas_along_*.
  __device__ int slice_along_n(int rows) const { return rank_n * rows >> log2(cluster.n); }
  __device__ int slice_along_m(int rows) const { return rank_m * rows >> log2(cluster.m); }
  __device__ uint16_t ctas_along_n() const {
    return cluster.n == 1 ? 0 : ((1 << cluster.n) - 1) << (cluster_rank() - rank_n);
  }
  __device__ uint16_t ctas_along_m() const {
    return cluster.m == 1 ? 0 : (1 | 1 << cluster.n) << (cluster_rank() - rank_m * cluster.n);
  }

 private:
  __device__ static int log2(int one_two_or_four) { return one_two_or_four >> 1; }
};

}  // namespace paddle_tune::cuda
