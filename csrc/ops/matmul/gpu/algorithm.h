// Configs as cuBLASLt's algorithms, and back. Every config records the library's version. One with
// no other field stands for the library's own first choice at each call's real size.
#pragma once

#include <array>
#include <optional>
#include <string>

#include "core/config.h"
#include "ops/matmul/gpu/library.h"
#include "ops/matmul/problem.h"

namespace paddle_tune::matmul {

constexpr const char* kCublasLtKernel = "cublaslt";

// An algorithm's id and settings, as plain numbers.
using Recipe = std::array<int, 9>;

Config config_of(const std::optional<Recipe>& recipe);
std::optional<Recipe> recipe_of(const Config& config);
Recipe recipe_of(const lt::Algorithm& algorithm);

// Empty for a config that is well formed, of this version, and keeps its sums in float32.
std::string why_not_a_recipe(const Config& config);

// None if the library has no such algorithm for the problem's types.
std::optional<lt::Algorithm> algorithm_of(const Recipe& recipe, const Problem& problem,
                                          lt::Context* context);

cudaDataType data_type(const Problem& problem);
lt::Compute compute_type(const Problem& problem);

}  // namespace paddle_tune::matmul
