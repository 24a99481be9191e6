// Thin wrappers of the PTX that every supported card has. Shared memory goes by 32-bit address.
#pragma once

#include <cstdint>

namespace paddle_tune::cuda {

constexpr int kWarpSize = 32;
constexpr uint32_t kAllLanes = 0xffffffffu;

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Volatile, or the compiler computes every epilogue address up front and spills in the main loop.
__device__ __forceinline__ int lane_index() {
  unsigned lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane < kWarpSize);
  return lane;
}

// The reduction lands in a uniform register, and so does all that follows from it.
__device__ __forceinline__ int uniform(int same_in_all_lanes) {
  return __reduce_max_sync(kAllLanes, same_in_all_lanes);
}

// Uniform registers have no instruction for min(), which would move its operands out of them.
__device__ __forceinline__ int uniform_min(int a, int b) {
  int negative_if_a;
  asm("shr.s32 %0, %1, 31;" : "=r"(negative_if_a) : "r"(a - b));
  return b + ((a - b) & negative_if_a);
}

// Volatile, as lane_index is.
__device__ __forceinline__ unsigned thread_index() {
  unsigned thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

// Of this lane's value and those of the lanes below it.
__device__ __forceinline__ int sum_up_to_lane(int value) {
  const int lane = lane_index();
#pragma unroll
  for (int step = 1; step < kWarpSize; step *= 2) {
    const int below = __shfl_up_sync(kAllLanes, value, step);
    if (lane >= step) value += below;
  }
  return value;
}

__device__ __forceinline__ int warp_index() { return uniform(threadIdx.x / kWarpSize); }

__device__ __forceinline__ void named_barrier(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

__device__ __forceinline__ int load_past_l1(const int* address) {
  int value;
  asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
  return value;
}

// 0 unless `condition`.
__device__ __forceinline__ int load_past_l1_if(bool condition, const int* address) {
  int value = 0;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.relaxed.gpu.global.s32 %0, [%1]; }"
               : "+r"(value)
               : "l"(address), "r"(int{condition})
               : "memory");
  return value;
}

// To global or shared memory.
__device__ __forceinline__ void store_if(bool condition, void* address, uint32_t value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.b32 [%0], %1; }" ::"l"(address),
               "r"(value), "r"(int{condition})
               : "memory");
}

__device__ __forceinline__ uint32_t load_shared(uint32_t address) {
  uint32_t value;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(value) : "r"(address) : "memory");
  return value;
}

__device__ __forceinline__ uint32_t load_shared_or(bool condition, uint32_t address,
                                                   uint32_t value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.shared.b32 %0, [%1]; }"
               : "+r"(value)
               : "r"(address), "r"(int{condition})
               : "memory");
  return value;
}

__device__ __forceinline__ uint32_t load_shared_two_bytes_or(bool condition, uint32_t address,
                                                             uint32_t value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.shared.u16 %0, [%1]; }"
               : "+r"(value)
               : "r"(address), "r"(int{condition})
               : "memory");
  return value;
}

__device__ __forceinline__ float2 load_shared_float2(uint32_t address) {
  float2 value;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
               : "=f"(value.x), "=f"(value.y)
               : "r"(address)
               : "memory");
  return value;
}

__device__ __forceinline__ float4 load_shared_float4(uint32_t address) {
  float4 value;
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(value.x), "=f"(value.y), "=f"(value.z), "=f"(value.w)
               : "r"(address)
               : "memory");
  return value;
}

__device__ __forceinline__ void store_shared(uint32_t address, uint32_t value) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(value) : "memory");
}

__device__ __forceinline__ void store_shared_if(bool condition, uint32_t address, uint32_t value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p st.shared.b32 [%0], %1; }" ::"r"(address),
               "r"(value), "r"(int{condition})
               : "memory");
}

__device__ __forceinline__ void store_shared(uint32_t address, float4 value) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address), "f"(value.x),
               "f"(value.y), "f"(value.z), "f"(value.w)
               : "memory");
}

__device__ __forceinline__ void increment_shared_if(bool condition, uint32_t address) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p red.shared.add.u32 [%0], 1; }" ::"r"(address),
      "r"(int{condition})
      : "memory");
}

// Lane i gives the address of 16-byte row i, and gets word i of each of the four 8-row matrices.
__device__ __forceinline__ void load_matrices(uint32_t (&words)[4], uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row_address)
               : "memory");
}

// Likewise, but lane 4*g + t gets 16-bit value g of rows 2t and 2t + 1.
__device__ __forceinline__ void load_matrices_transposed(uint32_t (&words)[4],
                                                         uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(row_address)
               : "memory");
}

// __byte_perm, without its masking of a selector that is not a constant.
__device__ __forceinline__ uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

// Transposes an 8x8 matrix of 16-bit values, of which lane 4*g + t holds pair t of row g.
__device__ __forceinline__ uint32_t transpose_matrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// Copies 4 or 16 bytes in the background; writes zeros and reads nothing unless `in_bounds`.
template <int kBytes>
__device__ __forceinline__ void copy_async(uint32_t to, const void* from, bool in_bounds = true) {
  const int bytes_read = in_bounds ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(bytes_read)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from),
                 "r"(bytes_read)
                 : "memory");
  }
}

// 16 bytes, with no branch around it. Unlike in copy_async, `in_bounds` costs no instruction.
__device__ __forceinline__ void copy_async_if(bool condition, uint32_t to, const void* from,
                                              bool in_bounds = true) {
  asm volatile(
      "{ .reg .pred p, past; setp.ne.b32 p, %2, 0; setp.eq.b32 past, %3, 0;"
      "  @p cp.async.cg.shared.global [%0], [%1], 16, past; }" ::"r"(to),
      "l"(from), "r"(int{condition}), "r"(int{in_bounds})
      : "memory");
}

// One instruction, where the compiler would keep each product in two registers or add it in parts.
__device__ __forceinline__ const char* row_address(const char* first, uint32_t row,
                                                   uint32_t row_bytes) {
  uint64_t offset;
  asm volatile("mul.wide.u32 %0, %1, %2;" : "=l"(offset) : "r"(row), "r"(row_bytes));
  return first + offset;
}

__device__ __forceinline__ void copy_word_async_if(bool condition, uint32_t to, const void* from) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4; }" ::"r"(
          to),
      "l"(from), "r"(int{condition})
      : "memory");
}

__device__ __forceinline__ void commit_async_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

template <int kGroupsLeft>
__device__ __forceinline__ void wait_for_async_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroupsLeft) : "memory");
}

// Waits for all of this thread's copies, as it must before it exits.
__device__ __forceinline__ void finish_async_copies() {
  commit_async_copies();
  wait_for_async_copies<0>();
}

// Dependent launch. Until this returns, the stream's previous kernel may still be writing, so
// global memory may be prefetched into L2 but neither read nor written.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace paddle_tune::cuda
