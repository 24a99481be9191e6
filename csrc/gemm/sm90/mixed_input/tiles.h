// The mixed-input kernel's compiled tiles, and what follows from each one's shape.
#pragma once

#include <algorithm>
#include <iterator>

#include "gemm/mixed_input.h"
#include "gemm/sm90/mixed_input/widths.h"
#include "gemm/sm90/plan.h"

namespace paddle_tune::gemm::mixed_input {

// The scale modes that a tile is compiled for.
enum Modes : int { kChannel = 1, kGroup128 = 2, kSmallGroups = 4, kCommon = 3, kAll = 7 };

struct Tile {
  int warpgroups_n;  // Consumer warpgroups side by side,
  int mma_tiles;     // each with this many wgmma tiles of 64 channels.
  int tokens;
  int warpgroups_k;  // Sets of those warpgroups, which take the stages of K in turn.
  int resident;      // The CTAs that a multiprocessor has registers for.
  int modes;
  bool adaptive = false;  // Whether `tokens` is only the most: see adaptive_kernel.cuh.
  int depth = 0;          // Of a stage, in bytes of a row of x, if not the usual.
  int x_bits = 8, weight_bits = 4;

  constexpr Tile holding(DType x, int bits) const {
    Tile tile = *this;
    tile.x_bits = 8 * size_of(x);
    tile.weight_bits = bits;
    return tile;
  }

  constexpr int channels() const { return warpgroups_n * mma_tiles * 64; }
  constexpr TileSize size() const { return {tokens, channels()}; }
  constexpr int consumer_warps() const { return warpgroups_n * warpgroups_k * 4; }
  constexpr int sums_per_thread() const { return mma_tiles * tokens / 2; }

  // Few tokens: a stage is mostly weights, and must be deep to be worth its barriers.
  constexpr bool is_narrow() const { return tokens <= 32; }
  // A stage has this many bytes of each row of x. A narrow one has 128 of each channel.
  constexpr int stage_k() const {
    const int deepest = 128 * x_bits / weight_bits;
    return depth ? std::min(depth, deepest) : is_narrow() ? deepest : 128;
  }
  constexpr int stage_values() const { return stage_k() * 8 / x_bits; }
  constexpr int x_bytes() const { return tokens * stage_k(); }
  constexpr int weight_bytes() const { return channels() * stage_values() * weight_bits / 8; }

  // Whether a CTA can go on to further tiles.
  constexpr bool persists() const { return adaptive || (warpgroups_k == 1 && resident == 1); }

  // Exchanging the largest tiles' sums costs more than splitting K could gain.
  constexpr bool can_split() const { return adaptive ? is_narrow() : sums_per_thread() <= 104; }

  // Whether a split-K store leaves a CTA's own part in its registers: see split_k.cuh.
  constexpr bool keeps_own_part() const { return warpgroups_k == 1 && !is_narrow(); }

  constexpr uint32_t widths() const { return width_mask(tokens, is_narrow()); }
  constexpr int width_count() const { return __builtin_popcount(widths()); }
  // Of a queued tile's channel scales, bias and token scales.
  constexpr int slot_vector_bytes() const { return 4 * kChannelTerms * channels() + 4 * tokens; }

  // The scheduler of a wider tile has no registers for it, and its calls have too many choices.
  constexpr bool can_sort() const { return adaptive && tokens <= 64; }

  // The token rows of a box that TMA stores.
  constexpr int box_tokens() const { return tokens % 16 ? tokens : tokens % 64 ? tokens / 2 : 64; }
  constexpr int boxes() const { return mma_tiles * tokens / box_tokens(); }
  constexpr int box_buffers() const { return std::min(boxes(), 208 / box_tokens()); }

  // Large tiles need the producer's registers, which only a whole warpgroup can give away.
  constexpr bool moves_registers() const {
    if (adaptive) return resident == 1 && !is_narrow();
    return resident == 1 && consumer_warps() > 4 &&
           sums_per_thread() >= (warpgroups_k > 1 ? 32 : 48);
  }
  constexpr int threads() const {
    return (consumer_warps() + (moves_registers() ? 4 : adaptive ? 2 : 1)) * 32;
  }
  constexpr bool takes_every_register() const { return tokens > 192 && tokens <= 208; }
  constexpr int producer_registers() const {
    if (adaptive) return consumer_warps() == 8 ? 40 : 56;  // Its scheduler needs 40.
    return takes_every_register() ? 24 : consumer_warps() == 8 ? 40 : 32;
  }
  constexpr int consumer_registers() const {
    if (adaptive && moves_registers() && consumer_warps() > 8)
      return consumer_warps() == 12 ? 152 : 104;
    if (takes_every_register()) return 240;
    if (moves_registers()) return consumer_warps() == 8 ? 232 : consumer_warps() == 12 ? 160 : 112;
    return 512 / ceil_div(resident * threads() / 32, 4) / 8 * 8;
  }

  // Else sums are promoted into half as many registers, which takes more instructions.
  constexpr bool holds_two_sets_of_sums() const {
    return 2 * sums_per_thread() + 32 <= consumer_registers();
  }

  // Summing x in the main loop takes a third set of sums.
  constexpr bool can_sum_x() const {
    return 3 * sums_per_thread() + (adaptive ? 48 : 40) <= consumer_registers();
  }

  constexpr bool serves(int groupsize) const {
    return modes & (groupsize == 0 ? kChannel : groupsize == 128 ? kGroup128 : kSmallGroups);
  }
};

constexpr bool kFixed = false, kAdaptive = true;

// clang-format off
inline constexpr Tile kTilesForFp8[] = {
    // warpgroups_n, mma_tiles, tokens, warpgroups_k, resident, modes
    {1, 1,   8, 2, 3, kCommon}, {1, 1,   8, 4, 2, kAll},    {2, 1,   8, 1, 3, kCommon},
    {2, 1,   8, 2, 2, kAll},    {4, 1,   8, 1, 2, kCommon},
    {1, 1,  16, 2, 3, kCommon}, {1, 1,  16, 4, 2, kAll},    {2, 1,  16, 1, 3, kCommon},
    {2, 1,  16, 2, 2, kAll},    {4, 1,  16, 1, 2, kCommon},
    {1, 1,  32, 2, 2, kAll},    {2, 1,  32, 1, 2, kAll},    {1, 1,  32, 4, 1, kCommon},
    {4, 1,  32, 1, 1, kCommon},
    {1, 1,  64, 2, 2, kChannel}, {2, 1,  64, 1, 2, kChannel}, {1, 1,  64, 3, 1, kAll},
    {2, 1,  64, 2, 1, kAll},    {3, 1,  64, 1, 1, kAll}, {4, 1,  64, 1, 1, kCommon},
    {2, 2,  64, 1, 1, kCommon},
    {3, 1,  80, 1, 1, kCommon}, {3, 1,  96, 1, 1, kCommon}, {3, 1, 112, 1, 1, kCommon},
    {3, 1, 128, 1, 1, kCommon}, {3, 1, 144, 1, 1, kChannel}, {3, 1, 152, 1, 1, kChannel},
    {3, 1, 160, 1, 1, kChannel},
    {2, 2,  96, 1, 1, kCommon}, {2, 2, 112, 1, 1, kGroup128}, {2, 2, 128, 1, 1, kCommon},
    {1, 1, 128, 2, 1, kCommon},
    // Every width, so that a call of one wave multiplies little padding whatever its M.
    {2, 1,  72, 1, 1, kCommon}, {2, 1,  80, 1, 1, kCommon}, {2, 1,  88, 1, 1, kCommon},
    {2, 1,  96, 1, 1, kCommon}, {2, 1, 104, 1, 1, kCommon}, {2, 1, 112, 1, 1, kCommon},
    {2, 1, 120, 1, 1, kCommon}, {2, 1, 128, 1, 1, kAll},    {2, 1, 136, 1, 1, kCommon},
    {2, 1, 144, 1, 1, kCommon}, {2, 1, 152, 1, 1, kCommon}, {2, 1, 160, 1, 1, kCommon},
    {2, 1, 168, 1, 1, kCommon}, {2, 1, 176, 1, 1, kCommon}, {2, 1, 184, 1, 1, kCommon},
    {2, 1, 192, 1, 1, kAll},    {2, 1, 200, 1, 1, kChannel}, {2, 1, 208, 1, 1, kChannel},
    {2, 1, 256, 1, 1, kChannel},

    {1, 1,  16, 2, 3, kAll, kAdaptive},    {2, 1,  16, 1, 3, kCommon, kAdaptive},
    {2, 1,  16, 2, 2, kCommon, kAdaptive}, {4, 1,  16, 1, 2, kAll, kAdaptive},
    {1, 1,  32, 2, 2, kAll, kAdaptive},    {2, 1,  32, 1, 2, kAll, kAdaptive},
    {4, 1,  32, 1, 1, kAll, kAdaptive},    {4, 1,  64, 1, 1, kAll, kAdaptive},
    {2, 2,  96, 1, 1, kCommon, kAdaptive}, {3, 1, 112, 1, 1, kSmallGroups, kAdaptive},
    {2, 2, 128, 1, 1, kGroup128, kAdaptive}, {2, 1, 192, 1, 1, kCommon, kAdaptive},
    {2, 1, 176, 1, 1, kSmallGroups, kAdaptive},
};

// Picked one by one for the most gain over many shapes. int4 per channel and in groups of 128 has
// them all. The rest have the kAll ones, which come within a few percent in half the build time.
inline constexpr Tile kTilesFor16Bits[] = {
    {1, 1,   8, 2, 3, kAll},    {2, 1,   8, 1, 3, kCommon}, {2, 2,   8, 1, 2, kAll},
    {1, 1,  16, 2, 2, kAll},    {2, 1,  16, 1, 2, kAll},
    {2, 1,  32, 1, 2, kAll, kFixed, 256},    {2, 1,  64, 1, 2, kAll, kFixed, 256},
    {3, 1,  64, 1, 1, kAll, kFixed, 256},    {3, 1,  96, 1, 1, kCommon, kFixed, 256},
    {2, 1, 128, 1, 1, kAll, kFixed, 256},    {3, 1, 128, 1, 1, kCommon},
    {2, 1, 144, 1, 1, kCommon},              {2, 1, 208, 1, 1, kAll},

    {2, 1,  16, 1, 3, kCommon, kAdaptive},   {4, 1,  16, 1, 2, kAll, kAdaptive},
    {2, 1,  32, 1, 2, kAll, kAdaptive},      {4, 1,  64, 1, 1, kAll, kAdaptive, 256},
    {2, 2, 128, 1, 1, kAll, kAdaptive},      {3, 1, 160, 1, 1, kCommon, kAdaptive},
    {2, 2,  16, 1, 2, kCommon, kAdaptive},
};
// clang-format on

}  // namespace paddle_tune::gemm::mixed_input
