// The host side of a launch: tensor maps, clusters and dependent launch.
#pragma once

#include <cuda.h>

#include <cstdint>

#include "core/device.h"

namespace paddle_tune::cuda {

// Row-major matrices, one after another, that TMA moves in boxes. Outside them it loads zeros and
// stores nothing.
struct Matrices {
  const void* data;
  int element_bytes;
  int64_t columns, rows, count = 1;
};

// Boxes with 128-byte rows are swizzled for wgmma when asked.
CUtensorMap make_tensor_map(const Matrices& matrices, int box_columns, int box_rows, bool swizzle);

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
  int cluster_blocks = 1;
};

// Launches a kernel whose one parameter is *params. On Hopper and later it may start before the
// stream's previous kernel ends, so it must call wait_for_previous_kernel().
void launch_kernel(const void* kernel, const void* params, const Grid& grid,
                   const DeviceInfo& device, Stream stream);

// How many blocks the card runs at once, one a multiprocessor, in clusters of this size. A cluster
// cannot span two of the card's groups of multiprocessors, so large ones leave some idle. Without
// a GPU, as when a heuristic is fitted, and with one, the answer must be the same: it is a rule.
int processors_for_clusters(const DeviceInfo& device, int cluster_blocks);

// The tile rows in a band of the raster, given each one's rows of `row_bytes`.
int band_height(int tile_rows, int64_t row_bytes, const DeviceInfo& device);

}  // namespace paddle_tune::cuda
