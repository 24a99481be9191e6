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
  bool slides = false;  // Each matrix then starts one row after the one before.
  int box_matrices = 1;
  // Unless 0, each row is cut into this many equal parts, and a box takes an equal share of its
  // columns from each. A column then counts within a part.
  int parts = 0;
};

// Boxes with rows of 64 or 128 bytes are swizzled when asked.
CUtensorMap make_tensor_map(const Matrices& matrices, int box_columns, int box_rows, bool swizzle);

// For storing up to `window` rows from any row on, without touching those that follow: see
// clipped_rows. Matrix i of the map is the `window` rows before row i, so TMA clips a box at row i.
CUtensorMap make_clipping_map(const Matrices& matrix, int window, int box_columns, int box_rows);

struct Grid {
  int64_t ctas;
  int threads;
  int shared_bytes = 0;
  int cluster_size = 1;
};

// Launches a kernel whose one parameter is *params. On Hopper and later it may start before the
// stream's previous kernel ends, so it must call wait_for_previous_kernel().
void launch_kernel(const void* kernel, const void* params, const Grid& grid,
                   const DeviceInfo& device, Stream stream);

}  // namespace paddle_tune::cuda
