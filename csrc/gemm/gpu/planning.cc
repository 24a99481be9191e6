#include "gemm/gpu/planning.h"

#include "core/error.h"

namespace paddle_tune::gemm {

std::string why_unknown_field(const Config& config, std::initializer_list<std::string_view> known) {
  for (const auto& [name, value] : config.fields) {
    if (std::find(known.begin(), known.end(), name) == known.end()) {
      return concat("kernel=", config.kernel, " has no field ", name);
    }
  }
  return {};
}

cuda::Raster raster_of(int64_t rows, int tile_rows, int64_t n, int tile_channels,
                       int64_t x_row_bytes, const DeviceInfo& device) {
  // A band stays in L2 while the weights stream past it. Where few rows would fit, a nearly square
  // wave of tiles reads the least.
  const int64_t band_rows = std::clamp<int64_t>(device.l2_bytes / 4 / x_row_bytes, 1536, 2048);
  return {static_cast<int>(ceil_div(rows, tile_rows)), static_cast<int>(ceil_div(n, tile_channels)),
          static_cast<int>(ceil_div(band_rows, tile_rows))};
}

}  // namespace paddle_tune::gemm
