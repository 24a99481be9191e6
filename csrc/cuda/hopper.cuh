// Thin wrappers of Hopper's PTX: mbarriers, clusters and the tensor copy engine (TMA).
#pragma once

#include <cuda.h>

#include "cuda/ptx.cuh"

namespace paddle_tune::cuda {

constexpr int kWarpgroupWarps = 4;
constexpr int kWarpgroupSize = kWarpgroupWarps * kWarpSize;

__device__ __forceinline__ bool elect_one_lane() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// The lanes meet again at once, which lets the code around stay in the uniform registers.
template <class Action>
__device__ __forceinline__ void in_one_lane(Action action) {
  if (elect_one_lane()) action();
  __syncwarp();
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Clusters. A launch without them has clusters of one CTA.

__device__ __forceinline__ int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

__device__ __forceinline__ int cluster_index() {
  int index;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}

// Skips the memory fence, for when only the order of execution matters.
__device__ __forceinline__ void relaxed_cluster_barrier() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

__device__ __forceinline__ uint32_t address_in_cta(uint32_t address, int cluster_rank) {
  uint32_t mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(cluster_rank));
  return mapped;
}

// Stores into another CTA of the cluster, and counts the bytes on that CTA's barrier.
__device__ __forceinline__ void store_remote(uint32_t address, float4 value, uint32_t barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(address),
      "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(barrier)
      : "memory");
}

// mbarriers.

constexpr int kBarrierBytes = 8;

__device__ __forceinline__ void init_barrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ __forceinline__ void arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ void arrive_if(bool condition, uint32_t barrier) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
          barrier),
      "r"(int{condition})
      : "memory");
}

__device__ __forceinline__ void arrive_in_cluster_if(bool condition, uint32_t barrier) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cluster.b64 _, [%0]; }" ::
          "r"(barrier),
      "r"(int{condition})
      : "memory");
}

__device__ __forceinline__ void arrive_expecting(uint32_t barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Arrives once this thread's asynchronous copies so far have landed.
__device__ __forceinline__ void arrive_after_async_copies(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

__device__ __forceinline__ bool has_completed(uint32_t barrier, uint32_t parity) {
  uint32_t done;
  asm volatile(
      "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
      "  selp.b32 %0, 1, 0, p; }"
      : "=r"(done)
      : "r"(barrier), "r"(parity)
      : "memory");
  return done;
}

__device__ __forceinline__ void wait(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred p;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "@!p bra again; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// TMA. A tensor map has three dimensions, innermost first, unless its rows are cut into parts.

struct Coordinates {
  int column, row, matrix = 0;
};

// In a map from make_clipping_map: a box that starts at row `first`, and ends after `rows` of them.
__device__ __forceinline__ Coordinates clipped_rows(int column, int first, int rows, int window) {
  return {column, window - rows, first + rows};
}

enum class Eviction : uint64_t { kNormal = 0x1000000000000000, kFirst = 0x12F0000000000000 };

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

__device__ __forceinline__ void prefetch_box(const CUtensorMap& map, Coordinates at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
               "r"(at.column), "r"(at.row), "r"(at.matrix)
               : "memory");
}

// `ctas` is the mask of the cluster's CTAs that all get the box, or 0 for this CTA alone.
__device__ __forceinline__ void load_box(uint32_t to, const CUtensorMap& map, Coordinates at,
                                         uint32_t barrier, uint16_t ctas = 0,
                                         Eviction eviction = Eviction::kNormal) {
  const auto policy = static_cast<uint64_t>(eviction);
  if (ctas == 0) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
        "l"(&map), "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(barrier), "l"(policy)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(to),
        "l"(&map), "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(barrier), "h"(ctas), "l"(policy)
        : "memory");
  }
}

// These two take a box from each part of the rows: see Matrices::parts.
__device__ __forceinline__ void prefetch_parts(const CUtensorMap& map, Coordinates at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(at.column), "r"(0), "r"(at.row), "r"(at.matrix)
               : "memory");
}

__device__ __forceinline__ void load_parts(uint32_t to, const CUtensorMap& map, Coordinates at,
                                           uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
      "l"(&map), "r"(at.column), "r"(0), "r"(at.row), "r"(at.matrix), "r"(barrier)
      : "memory");
}

// Each writing thread calls this between its stores and the barrier before store_box.
__device__ __forceinline__ void expose_stores_to_tma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ __forceinline__ void store_box(const CUtensorMap& map, Coordinates at, uint32_t from,
                                          Eviction eviction) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint"
      " [%0, {%1, %2, %3}], [%4], %5;"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(from), "l"(static_cast<uint64_t>(eviction))
      : "memory");
}

// Returns once all but the last few of this thread's store_box calls have read their shared memory.
template <int kBoxesLeft>
__device__ __forceinline__ void wait_for_box_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kBoxesLeft) : "memory");
}

// Stores four 8x8 matrices of 16-bit values; lane i gives the address of 16-byte row i.
__device__ __forceinline__ void store_matrices(uint32_t row_address, const uint32_t (&words)[4]) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row_address),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}

}  // namespace paddle_tune::cuda
