// matmul and addmm on a GPU: cuBLASLt, tuned over the algorithms that its heuristic proposes.
#include <algorithm>
#include <map>
#include <tuple>

#include "core/cuda_error.h"
#include "ops/matmul/gpu/plan.h"

namespace paddle_tune::matmul {
namespace {

constexpr int kMostProposals = 24;
constexpr size_t kMostPlans = 4096;  // For each thread; a plan is under a kilobyte.

// False for a card that is only described, about which the library cannot be asked.
bool is_present(const DeviceInfo& device) {
  return device.index < gpu_count() && device_info(device.index).name == device.name;
}

uint32_t alignment_of(const Args& args) {
  uintptr_t bits = kBestAlignment;
  for (const void* pointer : {args.a, args.b, args.bias, static_cast<const void*>(args.out)}) {
    bits |= reinterpret_cast<uintptr_t>(pointer);
  }
  return bits & -bits;
}

// Valid until this thread's next call.
const Plan& cached_plan(const std::optional<Recipe>& recipe, const Problem& problem, int device,
                        uint32_t alignment, size_t workspace_limit) {
  using Key =
      std::tuple<int64_t, int64_t, int64_t, int, int, uint32_t, size_t, std::optional<Recipe>>;
  thread_local std::map<Key, Plan> plans;
  const Key key{problem.m, problem.n, problem.k,       problem.variant_id(),
                device,    alignment, workspace_limit, recipe};
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  if (plans.size() >= kMostPlans) plans.clear();
  return plans.try_emplace(key, problem, device, alignment, workspace_limit, recipe).first->second;
}

// This plan sizes the workspace, which is given out before the pointers are seen.
const Plan& aligned_plan(const std::optional<Recipe>& recipe, const Problem& problem, int device) {
  return cached_plan(recipe, problem, device, kBestAlignment, kLargestWorkspace);
}

double flops_per_second(const Problem& problem, const DeviceInfo& device) {
  const double tensor_cores = device.compute_capability >= 90 ? 4096 : 1024;
  const double float32 = problem.tf32 ? tensor_cores / 2 : 256;
  const double per_cycle = problem.dtype == DType::kFloat32 ? float32 : tensor_cores;
  return per_cycle * device.processors * device.clock_hz;
}

class CublasLtFamily final : public Family {
  std::string_view kernel() const override { return kCublasLtKernel; }
  bool runs_on(const DeviceInfo& device) const override { return device.index != kCpu; }

  std::vector<Config> candidates(const Problem& problem, const DeviceInfo& device) const override {
    std::vector<Config> configs = {config_of(std::nullopt)};
    if (!is_present(device)) return configs;
    const DeviceGuard guard(device.index);
    const Plan& plan = aligned_plan(std::nullopt, problem, device.index);
    // The first choice is there already, in the form that follows M through the bucket.
    std::vector<Recipe> seen = {recipe_of(plan.algorithm())};
    for (const lt::Proposal& proposal : plan.proposals(kMostProposals)) {
      const Recipe recipe = recipe_of(proposal.algorithm);
      if (std::find(seen.begin(), seen.end(), recipe) != seen.end()) continue;
      seen.push_back(recipe);
      Config config = config_of(recipe);
      if (why_not_a_recipe(config).empty() && plan.checked(recipe)) {
        configs.push_back(std::move(config));
      }
    }
    return configs;
  }

  std::string why_unusable(const Config& config, const Problem& problem,
                           const DeviceInfo& device) const override {
    const std::string reason = why_not_a_recipe(config);
    const std::optional<Recipe> recipe = recipe_of(config);
    if (!reason.empty() || !recipe || !is_present(device)) return reason;
    const DeviceGuard guard(device.index);
    const lt::RelaxedCapture relaxed;
    if (algorithm_of(*recipe, problem, lt::context(device.index))) return "";
    return concat("cuBLASLt has no such algorithm for ", name_of(problem.dtype));
  }

  // Nothing is known of the algorithms but the library's own order, which equal costs keep.
  Cost cost(const Config& config, const Problem& problem, const DeviceInfo& device) const override {
    const double m = problem.m, n = problem.n, k = problem.k;
    const double elements = m * k + n * k + m * n * (problem.bias == Bias::kFull ? 2 : 1);
    Cost cost;
    cost.compute = 2 * m * n * k / flops_per_second(problem, device) * 1e6;
    cost.memory = elements * size_of(problem.dtype) / device.memory_bytes_per_second * 1e6;
    cost.overhead = recipe_of(config) ? 3.1 : 3;
    return cost;
  }

  size_t workspace_bytes(const Config& config, const Problem& problem) const override {
    if (gpu_count() == 0) return kLargestWorkspace;
    int device = 0;
    check_cuda(cudaGetDevice(&device), "finding the current GPU");
    return aligned_plan(recipe_of(config), problem, device).workspace_bytes();
  }

  void launch(const Config& config, const Args& args, const DeviceInfo& device,
              Stream stream) const override {
    if (reinterpret_cast<uintptr_t>(args.workspace) % kBestAlignment != 0) {
      fail("workspace starts at ", args.workspace, ", but must be aligned to ", kBestAlignment,
           " bytes; pass a whole allocation");
    }
    const std::optional<Recipe> recipe = recipe_of(config);
    const Plan* plan = &aligned_plan(recipe, args.problem, device.index);
    const size_t bytes = plan->workspace_bytes();
    if (const uint32_t alignment = alignment_of(args); alignment < kBestAlignment) {
      plan = &cached_plan(recipe, args.problem, device.index, alignment, bytes);
    }
    plan->run(args, bytes, stream);
  }
};

}  // namespace

const Family& cublaslt_family() {
  static const CublasLtFamily family;
  return family;
}

}  // namespace paddle_tune::matmul
