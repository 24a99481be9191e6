// The compiled instances of the block-scaled kernel, and its one parameter.
#pragma once

#include <cuda.h>

#include <iterator>

#include "gemm/block_scaled.h"
#include "gemm/fusion.h"
#include "gemm/sm90/plan.h"

namespace paddle_tune::gemm::block_scaled {

constexpr int kFewestTokens = 16;  // A swapped tile multiplies 16, 32, 64 or 128 tokens.
constexpr int kTokenLevels = 4;

struct Tile {
  // Swapped, weights are wgmma's rows and tokens its columns, of which it takes only as many as
  // are real. Else tokens are its rows, which makes promotion cheaper.
  bool swapped;
  int tokens, channels;
  int resident;   // The CTAs that a multiprocessor has registers for.
  int boxes = 0;  // Not swapped: the segments of a warpgroup's output that can be staged at once.

  constexpr TileSize size() const { return {tokens, channels}; }

  // The channels that share one staged weight scale, and one box of output.
  constexpr int segment() const { return channels % 64 ? 32 : 64; }
  // The widest tile has room for the sums of only half its channels at a time. That lets it share
  // out a last wave of few tiles as twice as many halves.
  constexpr bool has_halves() const { return channels > 192; }
  constexpr int warpgroups() const { return (swapped ? channels : tokens) / 64; }
  constexpr bool moves_registers() const { return resident == 1 && warpgroups() > 1; }
  constexpr int threads() const { return warpgroups() * 128 + (moves_registers() ? 128 : 96); }
  constexpr int stage_bytes() const { return (tokens + channels) * kBlock; }

  // Beside each stage: a weight scale for each segment, then the token scales.
  constexpr int weight_scale_bytes() const { return round_up(4 * channels / segment(), 16); }
  constexpr int scale_bytes() const { return weight_scale_bytes() + 4 * round_up(tokens, 32); }
};

// clang-format off
inline constexpr Tile kTiles[] = {
    {true, 16, 64, 3},    {true, 32, 64, 3},    {true, 64, 64, 2},    {true, 128, 64, 1},
    {true, 16, 128, 2},   {true, 32, 128, 2},   {true, 64, 128, 1},   {true, 128, 128, 1},
    {false, 64, 64, 3, 1},   {false, 64, 128, 1, 2},  {false, 128, 64, 2, 1},
    {false, 128, 128, 1, 2}, {false, 128, 192, 1, 3}, {false, 128, 256, 1, 2},
    {false, 128, 256, 1, 4}, {false, 192, 128, 1, 2}, {false, 128, 96, 1, 3},
    {false, 128, 160, 1, 5}, {false, 192, 96, 1, 3},
};
// clang-format on
inline constexpr int kTileCount = std::size(kTiles);

// The one tile that does either. It holds a scale block of gates and the block of their ups.
inline constexpr int kFusedTile = 13;
static_assert(kTiles[kFusedTile].tokens == kBlock && kTiles[kFusedTile].channels == 2 * kBlock);

// Byte offsets in shared memory, which begins with the stages: x, then weights.
struct SharedLayout {
  int results;  // Staging boxes, or the split-K buffer.
  int scales;
  int barriers;
  int total;
};

struct Params : KernelPlan {
  Args args;
  SharedLayout shared;
  bool out_outgrows_l2;
  Activation activation;
  CUtensorMap x[kTokenLevels];  // Swapped: boxes of 16 << i tokens. Else only the first.
  CUtensorMap weight, half_weight, out;
};

const void* kernel_for(int tile, RowLayout layout);
const void* fused_kernel_for(Fusion fusion, RowLayout layout);

}  // namespace paddle_tune::gemm::block_scaled
