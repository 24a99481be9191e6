// wgmma on e4m3 with float32 sums: D[64,N] += A[64,32] * B[N,32]^T, one warpgroup at a time.
//
// Lane 4*g + t of warp w holds, for each chunk c of 8 columns, four sums: d[4c] and d[4c+1] in row
// 16w + g at columns 8c + 2t and 8c + 2t + 1, and d[4c+2] and d[4c+3] eight rows further down.
#pragma once

#include <cstdint>

namespace paddle_tune::cuda {

constexpr int kWgmmaRows = 64;
constexpr int kWgmmaK = 32;
constexpr int kSwizzleBytes = 128;  // The row of every operand tile that wgmma reads.

// Describes a tile of 128-byte rows that TMA swizzled. The tile starts on a multiple of 1024 bytes;
// `address` may be up to 96 bytes into its first row. Each eight rows start `pitch` rows after the
// last eight.
__device__ __forceinline__ uint64_t describe_tile(uint32_t address, int pitch = 8) {
  const uint64_t stride = static_cast<uint64_t>(pitch * kSwizzleBytes / 16) << 32;
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  return (address & 0x3ffff) >> 4 | stride | kSwizzle128;
}

// Describes a tile of one repeated value: it needs neither strides nor a swizzle.
__device__ __forceinline__ uint64_t describe_constant_tile(uint32_t address) {
  return (address & 0x3ffff) >> 4;
}

// Descriptors count units of 16 bytes. Only the low word changes; saying so saves the carry.
__device__ __forceinline__ uint64_t advance_tile_by_units(uint64_t descriptor, uint32_t units) {
  return (descriptor & 0xffffffff00000000) | (static_cast<uint32_t>(descriptor) + units);
}

__device__ __forceinline__ uint64_t advance_tile(uint64_t descriptor, uint32_t bytes) {
  return advance_tile_by_units(descriptor, bytes / 16);
}

// Orders earlier register accesses before the wgmmas that follow.
__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kGroupsLeft>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kGroupsLeft) : "memory");
}

// Keeps the compiler from moving uses of the values across a fence or a wait.
template <int kCount>
__device__ __forceinline__ void pin(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

template <int kCount>
__device__ __forceinline__ void pin(uint32_t (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(values[i])::"memory");
}

// Keeps a descriptor from being computed later, just before its wgmma.
__device__ __forceinline__ void pin(uint64_t& descriptor) {
  uint32_t low[] = {static_cast<uint32_t>(descriptor)};
  pin(low);
  descriptor = (descriptor & 0xffffffff00000000) | low[0];
}

// Inline PTX has no operand arrays, so each N extends the operand lists of the one before.
// clang-format off
#define PT_D4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define PT_SUMS_8 PT_D4(0)
#define PT_SUMS_16 PT_SUMS_8, PT_D4(4)
#define PT_SUMS_24 PT_SUMS_16, PT_D4(8)
#define PT_SUMS_32 PT_SUMS_24, PT_D4(12)
#define PT_SUMS_40 PT_SUMS_32, PT_D4(16)
#define PT_SUMS_48 PT_SUMS_40, PT_D4(20)
#define PT_SUMS_56 PT_SUMS_48, PT_D4(24)
#define PT_SUMS_64 PT_SUMS_56, PT_D4(28)
#define PT_SUMS_72 PT_SUMS_64, PT_D4(32)
#define PT_SUMS_80 PT_SUMS_72, PT_D4(36)
#define PT_SUMS_88 PT_SUMS_80, PT_D4(40)
#define PT_SUMS_96 PT_SUMS_88, PT_D4(44)
#define PT_SUMS_104 PT_SUMS_96, PT_D4(48)
#define PT_SUMS_112 PT_SUMS_104, PT_D4(52)
#define PT_SUMS_120 PT_SUMS_112, PT_D4(56)
#define PT_SUMS_128 PT_SUMS_120, PT_D4(60)
#define PT_SUMS_136 PT_SUMS_128, PT_D4(64)
#define PT_SUMS_144 PT_SUMS_136, PT_D4(68)
#define PT_SUMS_152 PT_SUMS_144, PT_D4(72)
#define PT_SUMS_160 PT_SUMS_152, PT_D4(76)
#define PT_SUMS_168 PT_SUMS_160, PT_D4(80)
#define PT_SUMS_176 PT_SUMS_168, PT_D4(84)
#define PT_SUMS_184 PT_SUMS_176, PT_D4(88)
#define PT_SUMS_192 PT_SUMS_184, PT_D4(92)
#define PT_SUMS_200 PT_SUMS_192, PT_D4(96)
#define PT_SUMS_208 PT_SUMS_200, PT_D4(100)
#define PT_SUMS_216 PT_SUMS_208, PT_D4(104)
#define PT_SUMS_224 PT_SUMS_216, PT_D4(108)
#define PT_SUMS_232 PT_SUMS_224, PT_D4(112)
#define PT_SUMS_240 PT_SUMS_232, PT_D4(116)
#define PT_SUMS_248 PT_SUMS_240, PT_D4(120)
#define PT_SUMS_256 PT_SUMS_248, PT_D4(124)
#define PT_NAMES_8 "%0,%1,%2,%3"
#define PT_NAMES_16 PT_NAMES_8 ",%4,%5,%6,%7"
#define PT_NAMES_24 PT_NAMES_16 ",%8,%9,%10,%11"
#define PT_NAMES_32 PT_NAMES_24 ",%12,%13,%14,%15"
#define PT_NAMES_40 PT_NAMES_32 ",%16,%17,%18,%19"
#define PT_NAMES_48 PT_NAMES_40 ",%20,%21,%22,%23"
#define PT_NAMES_56 PT_NAMES_48 ",%24,%25,%26,%27"
#define PT_NAMES_64 PT_NAMES_56 ",%28,%29,%30,%31"
#define PT_NAMES_72 PT_NAMES_64 ",%32,%33,%34,%35"
#define PT_NAMES_80 PT_NAMES_72 ",%36,%37,%38,%39"
#define PT_NAMES_88 PT_NAMES_80 ",%40,%41,%42,%43"
#define PT_NAMES_96 PT_NAMES_88 ",%44,%45,%46,%47"
#define PT_NAMES_104 PT_NAMES_96 ",%48,%49,%50,%51"
#define PT_NAMES_112 PT_NAMES_104 ",%52,%53,%54,%55"
#define PT_NAMES_120 PT_NAMES_112 ",%56,%57,%58,%59"
#define PT_NAMES_128 PT_NAMES_120 ",%60,%61,%62,%63"
#define PT_NAMES_136 PT_NAMES_128 ",%64,%65,%66,%67"
#define PT_NAMES_144 PT_NAMES_136 ",%68,%69,%70,%71"
#define PT_NAMES_152 PT_NAMES_144 ",%72,%73,%74,%75"
#define PT_NAMES_160 PT_NAMES_152 ",%76,%77,%78,%79"
#define PT_NAMES_168 PT_NAMES_160 ",%80,%81,%82,%83"
#define PT_NAMES_176 PT_NAMES_168 ",%84,%85,%86,%87"
#define PT_NAMES_184 PT_NAMES_176 ",%88,%89,%90,%91"
#define PT_NAMES_192 PT_NAMES_184 ",%92,%93,%94,%95"
#define PT_NAMES_200 PT_NAMES_192 ",%96,%97,%98,%99"
#define PT_NAMES_208 PT_NAMES_200 ",%100,%101,%102,%103"
#define PT_NAMES_216 PT_NAMES_208 ",%104,%105,%106,%107"
#define PT_NAMES_224 PT_NAMES_216 ",%108,%109,%110,%111"
#define PT_NAMES_232 PT_NAMES_224 ",%112,%113,%114,%115"
#define PT_NAMES_240 PT_NAMES_232 ",%116,%117,%118,%119"
#define PT_NAMES_248 PT_NAMES_240 ",%120,%121,%122,%123"
#define PT_NAMES_256 PT_NAMES_248 ",%124,%125,%126,%127"

// Defines wgmma_bfloat16(d, a, b) or wgmma_float16, which add a product of depth 16.
#define PT_WGMMA_16_BITS(name, type, N, i0, i1, i2, i3, i4)                                      \
  __device__ __forceinline__ void wgmma_##name(float (&d)[N / 2], const uint32_t (&a)[4],        \
                                               uint64_t b) {                                     \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." #type "." #type               \
                 " {" PT_NAMES_##N "}, {%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4          \
                 ", 1, 1, 1, 0;"                                                                 \
                 : PT_SUMS_##N                                                                   \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                          \
  }

// Defines wgmma(d, a, b, accumulate) with A in shared memory and with A in registers, where a
// kSign of -1 subtracts the product.
#define PT_WGMMA(N, i0, i1, i2, i3, i4, i5, i6)                                                  \
  template <int kSign = 1>                                                                       \
  __device__ __forceinline__ void wgmma(float (&d)[N / 2], const uint32_t (&a)[4], uint64_t b,   \
                                        bool accumulate) {                                       \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #i5 ", 0;"                                   \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {" PT_NAMES_##N "},"  \
                 "{%" #i0 ", %" #i1 ", %" #i2 ", %" #i3 "}, %" #i4 ", p, %" #i6 ", 1; }"         \
                 : PT_SUMS_##N                                                                   \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int{accumulate}),     \
                   "n"(kSign));                                                                  \
  }                                                                                              \
  __device__ __forceinline__ void wgmma(float (&d)[N / 2], uint64_t a, uint64_t b,               \
                                        bool accumulate) {                                       \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #i2 ", 0;"                                   \
                 "wgmma.mma_async.sync.aligned.m64n" #N "k32.f32.e4m3.e4m3 {" PT_NAMES_##N "},"  \
                 "%" #i0 ", %" #i1 ", p, 1, 1; }"                                                \
                 : PT_SUMS_##N                                                                   \
                 : "l"(a), "l"(b), "r"(int{accumulate}));                                        \
  }                                                                                              \
  PT_WGMMA_16_BITS(bfloat16, bf16, N, i0, i1, i2, i3, i4)                                        \
  PT_WGMMA_16_BITS(float16, f16, N, i0, i1, i2, i3, i4)

PT_WGMMA(8, 4, 5, 6, 7, 8, 9, 10)
PT_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
PT_WGMMA(24, 12, 13, 14, 15, 16, 17, 18)
PT_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
PT_WGMMA(40, 20, 21, 22, 23, 24, 25, 26)
PT_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
PT_WGMMA(56, 28, 29, 30, 31, 32, 33, 34)
PT_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
PT_WGMMA(72, 36, 37, 38, 39, 40, 41, 42)
PT_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
PT_WGMMA(88, 44, 45, 46, 47, 48, 49, 50)
PT_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
PT_WGMMA(104, 52, 53, 54, 55, 56, 57, 58)
PT_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
PT_WGMMA(120, 60, 61, 62, 63, 64, 65, 66)
PT_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
PT_WGMMA(136, 68, 69, 70, 71, 72, 73, 74)
PT_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
PT_WGMMA(152, 76, 77, 78, 79, 80, 81, 82)
PT_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
PT_WGMMA(168, 84, 85, 86, 87, 88, 89, 90)
PT_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
PT_WGMMA(184, 92, 93, 94, 95, 96, 97, 98)
PT_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
PT_WGMMA(200, 100, 101, 102, 103, 104, 105, 106)
PT_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
PT_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
// clang-format on

}  // namespace paddle_tune::cuda
