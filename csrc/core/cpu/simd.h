// Compiles a piece of code for both the baseline instruction set and AVX2, and picks at run time.
#pragma once

namespace paddle_tune::cpu {

template <class Code>
[[gnu::flatten, gnu::noinline]] void run_baseline(const Code& code) {
  code();
}

#ifdef __x86_64__

inline bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

template <class Code>
[[gnu::flatten, gnu::target("avx2,fma")]] void run_avx2(const Code& code) {
  code();
}

#else

inline bool has_avx2() { return false; }

template <class Code>
void run_avx2(const Code& code) {
  run_baseline(code);
}

#endif

// All that `code` calls is inlined, so keep the building of error messages out of it.
template <class Code>
void run_vectorised(const Code& code) {
  has_avx2() ? run_avx2(code) : run_baseline(code);
}

}  // namespace paddle_tune::cpu
