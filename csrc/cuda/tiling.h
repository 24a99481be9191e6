// How output tiles are dealt out to CTAs; shared by kernels and the host code that plans them.
#pragma once

#include "core/integer.h"

namespace paddle_tune::cuda {

constexpr int kMostStages = 32;
constexpr int kPipelineBarrierBytes = kMostStages * 16;
constexpr int kAllBarrierBytes = kPipelineBarrierBytes + 16;  // See Barriers, in pipeline.cuh.
constexpr int kTileAlignment = 1024;                          // Of swizzled tiles in shared memory.
constexpr int kReservedSharedBytes = 1024;                    // What the driver takes for each CTA.

// See split_k.cuh.
constexpr int kSplitUnitBytes = 512;
constexpr int split_run(int tokens, int ctas) { return ceil_div(tokens / 8, ctas); }
constexpr int split_k_bytes(int channels, int tokens, int ctas, int local_parts) {
  return ctas * local_parts * split_run(tokens, ctas) * channels / 16 * kSplitUnitBytes;
}

// Neighbouring tiles along N (1, 2 or 4) and M (1 or 2), times parts of K.
struct ClusterShape {
  int n = 1, m = 1, k = 1;

  PADDLE_TUNE_HOST_DEVICE int size() const { return n * m * k; }
};

// While the previous kernel finishes, a CTA prefetches a stage's weights every `period` clocks.
struct Prefetch {
  bool enabled;
  int period;
};

struct TileIndex {
  int m, n;
};

// Walks the tiles in bands of `band` tile rows, column by column within a band. The tiles that run
// together then share rows of both operands in L2.
struct Raster {
  int tiles_m, tiles_n, band;

  PADDLE_TUNE_HOST_DEVICE int count() const { return tiles_m * tiles_n; }

  PADDLE_TUNE_HOST_DEVICE TileIndex at(unsigned position) const {
    if (tiles_m == 1) return {0, static_cast<int>(position)};
    const unsigned first_row = position / (band * tiles_n) * band;
    const unsigned within = position - first_row * tiles_n;
    const unsigned rows_left = tiles_m - first_row;
    const unsigned rows = rows_left < static_cast<unsigned>(band) ? rows_left : band;
    return {static_cast<int>(first_row + within % rows), static_cast<int>(within / rows)};
  }
};

// Steps dealt out as evenly as possible.
struct Shares {
  int each, left_over;

  PADDLE_TUNE_HOST_DEVICE static Shares of(unsigned steps, unsigned parts) {
    return {static_cast<int>(steps / parts), static_cast<int>(steps % parts)};
  }

  PADDLE_TUNE_HOST_DEVICE int count(int part) const { return each + (part < left_over); }
  PADDLE_TUNE_HOST_DEVICE int first(int part) const {
    return each * part + (part < left_over ? part : left_over);
  }
};

}  // namespace paddle_tune::cuda
