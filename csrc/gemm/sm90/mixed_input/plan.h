// A config of the mixed-input kernel, and all that it implies for a problem on a card.
#pragma once

#include <string>

#include "gemm/sm90/mixed_input/instances.h"
#include "gemm/sm90/mixed_input/params.h"

namespace paddle_tune::gemm::mixed_input {

struct Choice : Launch {
  // Adaptive tiles: one of the `resident` places on each multiprocessor stays free for the next
  // kernel, whose start then hides behind this one.
  bool spare = false;
  const Kernel* kernel = nullptr;  // Null if none is compiled for the tile.
  Fusion fusion = {};              // Of a call, and no part of the config.

  static Choice of(const Config& config, const Problem& problem);
  Config config() const;

  // Gathered rows cannot be multicast.
  Choice with(Fusion fused) const {
    Choice choice = *this;
    choice.fusion = fused;
    if (fused.gathers) choice.cluster.n = 1;
    return choice;
  }

  const Tile& shape() const { return kernel->tile; }
  bool splits() const { return cluster.k > 1 || shape().warpgroups_k > 1; }
  int k_stages(const Problem& problem) const {
    return ceil_div(problem.x_row_bytes(), shape().stage_k());
  }
  int wave(const DeviceInfo& device) const {
    return Launch::wave(device) / resident * (resident - spare);
  }
  cuda::Raster raster(const Problem& problem, const DeviceInfo& device) const;
};

// The values of K that wgmma may sum before a promotion. Its truncation hurts most when all
// products have one sign: the error is then about 7e-4 at 256, 2.5e-3 at 512 and 8e-3 at 1024.
// Products with e4m3 weights have more bits, and lose three times as much.
constexpr int promotion_k(const Problem& problem, DType out_dtype) {
  if (problem.format == Format::kE4m3) return 128;
  return problem.fast_accum ? 8192 : out_dtype != DType::kBFloat16 ? 256 : 384;
}

// The values of K after which wgmma's accumulator must start from zero. Once an outlier channel of
// x has entered it, every later product is truncated at the outlier's scale, which costs up to
// 5e-5 times the square root of their number.
constexpr int restart_k(DType out_dtype) { return out_dtype != DType::kBFloat16 ? 256 : 2304; }

// Empty if the choice can run the problem at any M.
std::string why_unusable(const Choice& choice, const Problem& problem, const DeviceInfo& device);

// Returns the number of stages, which is too small if the tile does not fit.
int lay_out(const Choice& choice, const Problem& problem, const DeviceInfo& device,
            SharedLayout& shared, FusedLayout& fused);
bool has_room(const Choice& choice, const Problem& problem, const DeviceInfo& device);

// Whether a call sums x beforehand: see group_sums.h.
inline bool needs_group_sums(const Choice& choice, const Problem& problem) {
  return problem.zero_points && problem.scales_group_sums() && !choice.shape().is_narrow();
}

// The stages that follow those of K, to add zero points of this dtype.
int zero_stages(const Choice& choice, const Problem& problem, DType zero_points);

void launch(const Choice& choice, const Args& args, const DeviceInfo& device, Stream stream);

}  // namespace paddle_tune::gemm::mixed_input
