// Moves codes between an atom (see atom.h) and a byte for each, on the CPU. Every layout is a
// permutation of the bits of two neighbouring channels, so one piece of code serves them all.
#pragma once

#include <cstring>

#include "gemm/formats/atom.h"

namespace paddle_tune::gemm {

class CodeLayout {
  static constexpr int kSize = mixed_input::kAtomSize;

 public:
  // place(k, n, bit) counts bits from the start of an atom, for n of 0 or 1. A 4-bit packing that
  // numbers its codes in its own way gives the code that each of its nibbles stands for.
  CodeLayout(int bits, int (*place)(int k, int n, int bit), int (*code_of)(int nibble) = nullptr)
      : atom_bytes_(kSize * kSize * bits / 8), place_(place) {
    for (int k = 0; k < kSize; ++k) {
      code_of_[k] = code_of ? code_of(k) : k;
      nibble_of_[code_of_[k]] = k;
      for (int n = 0; n < 2; ++n) {
        byte_of_[n][k] = place(k, n, 0) / 8;
        for (int bit = 0; bits == 4 && bit < 4; ++bit) {
          const int plain = 8 * k + 4 * n + bit, packed = place(k, n, bit);
          packer_.connect(plain, packed);
          unpacker_.connect(packed, plain);
        }
      }
    }
  }

  int place_of(int k, int n, int bit) const {
    return has_nibbles() ? place_(k, n, bit) : place_(k, n, 0) + bit;
  }
  uint8_t nibble_of(int code) const { return nibble_of_[code]; }

  // Of an even channel and the next, for `count` values of K from `k` on.
  void read(const void* codes, int64_t total_k, int64_t channel, int64_t k, int64_t count,
            uint8_t* __restrict even, uint8_t* __restrict odd) const {
    const uint8_t* run = static_cast<const uint8_t*>(codes) + offset_of(total_k, channel, k);
    for (int64_t at = 0; at < count; at += kSize, run += atom_bytes_) {
      if (has_nibbles()) {
        const Bytes pairs = unpacker_(load(run));
        store(select(code_of_, pairs & 15), even + at);
        store(select(code_of_, pairs >> 4), odd + at);
        continue;
      }
      for (int i = 0; i < kSize; ++i) {
        even[at + i] = run[byte_of_[0][i]];
        odd[at + i] = run[byte_of_[1][i]];
      }
    }
  }

  // Likewise, for all of K.
  void write(void* codes, int64_t total_k, int64_t channel, const uint8_t* even,
             const uint8_t* odd) const {
    uint8_t* __restrict run = static_cast<uint8_t*>(codes) + offset_of(total_k, channel, 0);
    for (int64_t at = 0; at < total_k; at += kSize, run += atom_bytes_) {
      if (has_nibbles()) {
        const Bytes low = select(nibble_of_, load(even + at));
        store(packer_(low | select(nibble_of_, load(odd + at)) << 4), run);
        continue;
      }
      for (int i = 0; i < kSize; ++i) {
        run[byte_of_[0][i]] = even[at + i];
        run[byte_of_[1][i]] = odd[at + i];
      }
    }
  }

 private:
  using Bytes = uint8_t __attribute__((vector_size(kSize)));

  static Bytes load(const uint8_t* from) {
    Bytes bytes;
    std::memcpy(&bytes, from, kSize);
    return bytes;
  }
  static void store(Bytes bytes, uint8_t* to) { std::memcpy(to, &bytes, kSize); }
  static Bytes select(Bytes table, Bytes indices) {
#ifdef __clang__
    return __builtin_shufflevector(table, indices);
#else
    return __builtin_shuffle(table, indices);
#endif
  }

  // Of 128 bits. Each step fetches one bit of every byte of the result.
  struct Permutation {
    Bytes source_bytes[8] = {}, source_masks[8] = {};
    bool is_identity = true;

    void connect(int from, int to) {
      source_bytes[to % 8][to / 8] = from / 8;
      source_masks[to % 8][to / 8] = 1 << from % 8;
      is_identity &= from == to;
    }
    Bytes operator()(Bytes source) const {
      if (is_identity) return source;
      Bytes result = {};
#pragma GCC unroll 8
      for (int bit = 0; bit < 8; ++bit) {
        const auto is_set =
            (select(source, source_bytes[bit]) & source_masks[bit]) == source_masks[bit];
        const uint8_t value = 1 << bit;
        result |= reinterpret_cast<Bytes>(is_set) & value;
      }
      return result;
    }
  };

  bool has_nibbles() const { return atom_bytes_ == mixed_input::kMatrixBytes; }
  int64_t offset_of(int64_t total_k, int64_t channel, int64_t k) const {
    return 4 * mixed_input::word_index(k, channel, total_k, has_nibbles() ? 1 : 2, 0);
  }

  int atom_bytes_;
  int (*place_)(int k, int n, int bit);
  Bytes code_of_ = {}, nibble_of_ = {};
  Permutation packer_, unpacker_;
  uint8_t byte_of_[2][kSize] = {};
};

}  // namespace paddle_tune::gemm
