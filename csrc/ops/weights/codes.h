// Packs codes that need nothing of their scales, on any device: the bytes that pack_weight gives.
#pragma once

#include <cstring>

#include "core/device.h"
#include "core/integer.h"
#include "gemm/formats/atom.h"

namespace paddle_tune::weights {

// Each pair of channels in an atom is a permutation of its bits. See gemm/formats/code_layout.h.
struct CodeArgs {
  int64_t pairs, atoms_k;   // All the experts' pairs of channels in atoms, and K / 16.
  int matrices;             // Of an atom: 1 for 4-bit codes, and 2 for 8-bit ones.
  uint64_t nibbles;         // 4 bits: the nibble that stands for each code.
  uint8_t sources[2][128];  // Of each bit in each matrix: the even channel's bits, then the odd's.
  const uint8_t* elements;  // [...,N,K * bits / 8]
  uint8_t* codes;
};

PADDLE_TUNE_HOST_DEVICE inline void pack_pair_of_atom(const CodeArgs& args, int64_t pair) {
  constexpr int kPairs = gemm::mixed_input::kAtomSize / 2;
  const int64_t atom = pair / kPairs, strip = atom / args.atoms_k;
  const int64_t pitch = args.atoms_k * args.matrices, row = 2 * (strip * kPairs + pair % kPairs);
  const int64_t even = row * pitch + atom % args.atoms_k * args.matrices, odd = even + pitch;
  const auto load = [&](int64_t index) {
    uint64_t word;
    memcpy(&word, args.elements + 8 * index, sizeof word);
    return word;
  };
  const auto as_nibbles = [&](uint64_t codes) {
    uint64_t nibbles = 0;
    for (int at = 0; at < 64; at += 4)
      nibbles |= (args.nibbles >> 4 * (codes >> at & 15) & 15) << at;
    return nibbles;
  };
  const bool is_wide = args.matrices == 2;
  const uint64_t first = is_wide ? load(even) : as_nibbles(load(even));
  const uint64_t second = is_wide ? load(even + 1) : as_nibbles(load(odd));
  const uint64_t third = is_wide ? load(odd) : 0, fourth = is_wide ? load(odd + 1) : 0;
  for (int half = 0; half < 2 * args.matrices; ++half) {
    uint64_t packed = 0;
    for (int bit = 0; bit < 64; ++bit) {
      const int source = args.sources[half / 2][half % 2 * 64 + bit];
      const uint64_t word = source < 64    ? first
                            : source < 128 ? second
                            : source < 192 ? third
                                           : fourth;
      packed |= (word >> source % 64 & 1) << bit;
    }
    const int64_t run = (atom * args.matrices + half / 2) * kPairs + pair % kPairs;
    memcpy(args.codes + 16 * run + 8 * (half % 2), &packed, sizeof packed);
  }
}

void run_on_cpu(const CodeArgs& args);
void run_on_gpu(const CodeArgs& args, const DeviceInfo& device,
                Stream stream);  // CUDA builds only.

}  // namespace paddle_tune::weights
