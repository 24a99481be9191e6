// mixed_mm's Hopper family, which is planned as an fp8 x int4 problem of the same bytes.
#include "cuda/launch.h"
#include "gemm/formats/int8.h"
#include "gemm/sm90/mixed_input/cost.h"
#include "gemm/sm90/mixed_input/launch.h"
#include "ops/mixed_mm/problem.h"

namespace paddle_tune::mixed_mm {
namespace {

using fp8int4::WgmmaChoice;

// Fast accumulation, because nothing is promoted.
fp8int4::Problem as_int4(const Problem& problem) {
  return {problem.m, problem.n, 2 * problem.k, 0, false, true};
}

fp8int4::Args as_int4(const Args& args) {
  fp8int4::Args same_bytes;
  same_bytes.problem = as_int4(args.problem);
  same_bytes.x = args.a;
  same_bytes.scale = args.scale;
  same_bytes.scale_dtype = args.scale_dtype;
  same_bytes.out = args.out;
  same_bytes.out_dtype = args.problem.dtype;
  return same_bytes;
}

bool is_offered(const WgmmaChoice& choice) {
  return has_tile(choice.shape()) && choice.cluster.m == 1;
}

class WgmmaFamily : public Family {
 public:
  std::string_view kernel() const override { return "wgmma"; }
  bool runs_on(const DeviceInfo& device) const override { return device.compute_capability == 90; }

  std::vector<Config> candidates(const Problem& problem, const DeviceInfo& device) const override {
    return fp8int4::wgmma_candidates(as_int4(problem), device, is_offered);
  }

  std::string why_unusable(const Config& config, const Problem& problem,
                           const DeviceInfo& device) const override {
    const std::string reason = fp8int4::why_config_unusable(config, as_int4(problem), device);
    if (!reason.empty() || is_offered(WgmmaChoice::of(config))) return reason;
    return "mixed_mm is not built for its tile, or for cluster_m";
  }

  Cost cost(const Config& config, const Problem& problem, const DeviceInfo& device) const override {
    return fp8int4::wgmma_cost(WgmmaChoice::of(config), as_int4(problem), device);
  }

  void launch(const Config& config, const Args& args, const DeviceInfo& device,
              Stream stream) const override {
    const WgmmaChoice choice = WgmmaChoice::of(config);
    const Problem& problem = args.problem;
    const int depth = choice.shape().stage_depth() / 2;
    const bool is_float16 = problem.dtype == DType::kFloat16;
    fp8int4::WgmmaParams p = fp8int4::params_of(choice, as_int4(args), device);
    p.weight = problem.transposed ? cuda::make_tensor_map({args.b, 1, problem.k, problem.n}, depth,
                                                          choice.shape().channels(), true)
                                  : cuda::make_tensor_map({args.b, 1, problem.n, problem.k},
                                                          kBoxChannels, depth, true);
    p.weights_are_unsigned = !args.is_signed;
    p.output.factor = is_float16 ? 1 : kBFloat16Divisor;
    const auto kernel = is_float16 ? kernel_for<DType::kFloat16> : kernel_for<DType::kBFloat16>;
    fp8int4::launch_wgmma(kernel(choice.tile, problem.transposed), choice, p, device, stream);
  }
};

}  // namespace

const Family& wgmma_family() {
  static const WgmmaFamily family;
  return family;
}

}  // namespace paddle_tune::mixed_mm
