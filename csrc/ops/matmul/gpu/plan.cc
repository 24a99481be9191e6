#include "ops/matmul/gpu/plan.h"

#include <algorithm>

#include "core/error.h"

namespace paddle_tune::matmul {
namespace {

// Below this, kernels differ in ways that an algorithm's stated alignment may not show.
constexpr uint32_t kVectorBytes = 16;

template <class Value>
void set(lt::Operation* operation, lt::OperationKey key, const Value& value) {
  lt::check(lt::library().set_operation(operation, key, &value, sizeof value), "describing a GEMM");
}

template <class Value>
void set(lt::Preference* preference, lt::PreferenceKey key, const Value& value) {
  lt::check(lt::library().set_preference(preference, key, &value, sizeof value), "setting a limit");
}

bool takes_alignment(const lt::Algorithm& algorithm, uint32_t alignment) {
  using Key = lt::CapabilityKey;
  if (alignment >= kBestAlignment) return true;
  for (const Key key : {Key::kAlignmentA, Key::kAlignmentB, Key::kAlignmentC, Key::kAlignmentD}) {
    uint32_t needed = 0;
    size_t written = 0;
    const lt::Status status =
        lt::library().get_capability(&algorithm, key, &needed, sizeof needed, &written);
    if (status != lt::Status::kSuccess || std::max(needed, kVectorBytes) > alignment) return false;
  }
  return true;
}

}  // namespace

Plan::Plan(const Problem& problem, int device, uint32_t alignment, size_t workspace_limit,
           const std::optional<Recipe>& recipe)
    : library_(lt::library()),
      context_(lt::context(device)),
      problem_(problem),
      alignment_(alignment),
      workspace_limit_(workspace_limit) {
  describe(problem.bias == Bias::kRow);
  std::vector<lt::Proposal> first = proposals(1);
  if (first.empty() && bias_in_epilogue_) {
    describe(false);
    first = proposals(1);
  }
  if (first.empty()) {
    fail("cuBLASLt ", lt::version(), " has no algorithm for M=", problem.m, ", N=", problem.n,
         " and K=", problem.k, " in ", name_of(problem.dtype), " with tensors aligned to ",
         alignment, " bytes; pass copies of views, pad N and K to multiples of 8, or split M");
  }
  chosen_ = recipe ? checked(*recipe).value_or(first[0]) : first[0];
}

Plan::Owned<lt::Layout> Plan::layout(int64_t rows, int64_t columns, int64_t stride) const {
  lt::Layout* created = nullptr;
  lt::check(library_.create_layout(&created, data_type(problem_), rows, columns, stride),
            "describing a matrix");
  return {created, library_.destroy_layout};
}

void Plan::describe(bool bias_in_epilogue) {
  bias_in_epilogue_ = bias_in_epilogue;
  lt::Operation* operation = nullptr;
  lt::check(library_.create_operation(&operation, compute_type(problem_), CUDA_R_32F),
            "describing a GEMM");
  operation_ = {operation, library_.destroy_operation};
  if (problem_.transposed) set(operation, lt::OperationKey::kTransposeA, lt::kTranspose);
  if (bias_in_epilogue) {
    set(operation, lt::OperationKey::kEpilogue, lt::kBiasEpilogue);
    // The heuristic reads only this pointer's alignment.
    set(operation, lt::OperationKey::kBiasPointer, uintptr_t{alignment_});
  }
  const int64_t m = problem_.m, n = problem_.n, k = problem_.k;
  a_ = layout(k, m, k);
  b_ = problem_.transposed ? layout(k, n, k) : layout(n, k, n);
  // A stride of 0 repeats one row of bias for every token.
  addend_ = layout(n, m, problem_.bias == Bias::kRow && !bias_in_epilogue ? 0 : n);
  out_ = layout(n, m, n);
}

std::vector<lt::Proposal> Plan::proposals(int most) const {
  return proposals(most, workspace_limit_);
}

std::vector<lt::Proposal> Plan::proposals(int most, size_t workspace_limit) const {
  using Key = lt::PreferenceKey;
  const lt::RelaxedCapture relaxed;
  lt::Preference* preference = nullptr;
  lt::check(library_.create_preference(&preference), "setting a limit");
  const Owned<lt::Preference> owner(preference, library_.destroy_preference);
  set(preference, Key::kWorkspaceBytes, uint64_t{workspace_limit});
  set(preference, Key::kReductions, lt::kReductionInComputeType);
  for (const Key key : {Key::kAlignmentA, Key::kAlignmentB, Key::kAlignmentC, Key::kAlignmentD}) {
    set(preference, key, alignment_);
  }

  std::vector<lt::Proposal> found(most);
  int count = 0;
  const lt::Status status =
      library_.propose(context_, operation_.get(), b_.get(), a_.get(), addend_.get(), out_.get(),
                       preference, most, found.data(), &count);
  if (status == lt::Status::kNotSupported) return {};
  lt::check(status, "looking for algorithms");
  found.resize(count);
  return found;
}

std::optional<lt::Proposal> Plan::checked(const Recipe& recipe) const {
  const lt::RelaxedCapture relaxed;
  const std::optional<lt::Algorithm> algorithm = algorithm_of(recipe, problem_, context_);
  if (!algorithm || !takes_alignment(*algorithm, alignment_)) return std::nullopt;
  lt::Proposal result = {};
  const lt::Status status =
      library_.check_algorithm(context_, operation_.get(), b_.get(), a_.get(), addend_.get(),
                               out_.get(), &*algorithm, &result);
  if (status != lt::Status::kSuccess || result.workspace_bytes > workspace_limit_) {
    return std::nullopt;
  }
  result.algorithm = *algorithm;
  return result;
}

lt::Status Plan::launch(const lt::Algorithm& algorithm, const Args& args, size_t workspace_bytes,
                        Stream stream) const {
  const bool adds = args.bias && !bias_in_epilogue_;
  const float alpha = 1, beta = adds ? 1 : 0;
  return library_.matmul(context_, operation_.get(), &alpha, args.b, b_.get(), args.a, a_.get(),
                         &beta, adds ? args.bias : args.out, addend_.get(), args.out, out_.get(),
                         &algorithm, args.workspace, workspace_bytes,
                         static_cast<cudaStream_t>(stream));
}

void Plan::run(const Args& args, size_t workspace_bytes, Stream stream) const {
  const lt::RelaxedCapture relaxed;
  if (bias_in_epilogue_) set(operation_.get(), lt::OperationKey::kBiasPointer, args.bias);
  lt::Status status = launch(chosen_.algorithm, args, workspace_bytes, stream);
  if (status == lt::Status::kNotSupported) {
    // The library's check does not promise that an algorithm will run.
    for (const lt::Proposal& first : proposals(1, workspace_bytes)) {
      status = launch(first.algorithm, args, workspace_bytes, stream);
    }
  }
  lt::check(status, "launching a GEMM");
}

}  // namespace paddle_tune::matmul
