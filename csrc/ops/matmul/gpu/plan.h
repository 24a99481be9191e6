// One problem as cuBLASLt sees it, with the algorithm that runs it. cuBLASLt is column-major, so it
// is asked for out^T = b^T a^T: its A is our b, its B is our a, and its rows are our N.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "ops/matmul/gpu/algorithm.h"

namespace paddle_tune::matmul {

constexpr size_t kLargestWorkspace = size_t{32} << 20;
constexpr uint32_t kBestAlignment = 256;  // No algorithm asks for more.

// Not thread-safe: a call's bias pointer is kept in a descriptor. The GPU must be current.
class Plan {
 public:
  // Takes the recipe where it can run the problem within these limits, and else the first choice.
  Plan(const Problem& problem, int device, uint32_t alignment, size_t workspace_limit,
       const std::optional<Recipe>& recipe);

  // The library's best algorithms for the problem, best first.
  std::vector<lt::Proposal> proposals(int most) const;
  // None if the recipe cannot run the problem within the limits.
  std::optional<lt::Proposal> checked(const Recipe& recipe) const;

  const lt::Algorithm& algorithm() const { return chosen_.algorithm; }
  size_t workspace_bytes() const { return chosen_.workspace_bytes; }

  // args.workspace holds `workspace_bytes`, which is no less than the plan asked for.
  void run(const Args& args, size_t workspace_bytes, Stream stream) const;

 private:
  template <class Descriptor>
  using Owned = std::unique_ptr<Descriptor, lt::Status (*)(Descriptor*)>;

  Owned<lt::Layout> layout(int64_t rows, int64_t columns, int64_t stride) const;
  void describe(bool bias_in_epilogue);
  std::vector<lt::Proposal> proposals(int most, size_t workspace_limit) const;
  lt::Status launch(const lt::Algorithm& algorithm, const Args& args, size_t workspace_bytes,
                    Stream stream) const;

  const lt::Library& library_;
  lt::Context* context_;
  Problem problem_;
  uint32_t alignment_;
  size_t workspace_limit_;
  bool bias_in_epilogue_ = false;
  Owned<lt::Operation> operation_{nullptr, nullptr};
  Owned<lt::Layout> a_{nullptr, nullptr}, b_{nullptr, nullptr};
  Owned<lt::Layout> addend_{nullptr, nullptr}, out_{nullptr, nullptr};
  lt::Proposal chosen_ = {};
};

}  // namespace paddle_tune::matmul
