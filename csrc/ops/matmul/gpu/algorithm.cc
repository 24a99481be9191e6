#include "ops/matmul/gpu/algorithm.h"

#include <algorithm>
#include <iterator>

#include "core/error.h"

namespace paddle_tune::matmul {
namespace {

using Key = lt::AlgorithmKey;

// The narrow fields are read and written as the low bytes of an int.
static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

struct Field {
  std::string_view name;
  Key key;
  size_t bytes;
  int absent = 0;  // The library's default, which a config leaves out.
};

constexpr int kNoId = -1;
constexpr Field kFields[] = {{"algo", Key::kId, 4, kNoId},
                             {"tile", Key::kTile, 4},
                             {"stages", Key::kStages, 4},
                             {"split_k", Key::kSplitK, 4, 1},
                             {"reduction", Key::kReduction, 4},
                             {"swizzle", Key::kSwizzle, 4},
                             {"custom", Key::kCustomOption, 4},
                             {"inner_shape", Key::kInnerShape, 2},
                             {"cluster_shape", Key::kClusterShape, 2}};
static_assert(std::size(kFields) == Recipe().size());

}  // namespace

Config config_of(const std::optional<Recipe>& recipe) {
  Config config{kCublasLtKernel, {{"version", lt::version()}}};
  for (size_t i = 0; recipe && i < recipe->size(); ++i) {
    const int value = (*recipe)[i];
    if (value != kFields[i].absent) config.fields.emplace_back(kFields[i].name, value);
  }
  return config;
}

std::optional<Recipe> recipe_of(const Config& config) {
  if (config.get("algo", kNoId) == kNoId) return std::nullopt;
  Recipe recipe;
  for (size_t i = 0; i < recipe.size(); ++i) {
    recipe[i] = config.get(kFields[i].name, kFields[i].absent);
  }
  return recipe;
}

Recipe recipe_of(const lt::Algorithm& algorithm) {
  Recipe recipe = {};
  for (size_t i = 0; i < recipe.size(); ++i) {
    size_t written = 0;
    lt::check(lt::library().get_algorithm(&algorithm, kFields[i].key, &recipe[i], kFields[i].bytes,
                                          &written),
              "reading an algorithm");
  }
  return recipe;
}

std::string why_not_a_recipe(const Config& config) {
  const int version = config.get("version");
  if (version == 0) return concat("it must give cuBLASLt's version, as version=", lt::version());
  if (version != lt::version()) {
    return concat("it is for cuBLASLt ", version, ", but ", lt::version(), " is loaded");
  }
  for (const auto& given : config.fields) {
    if (given.first == "version") continue;
    const Field* const field =
        std::find_if(std::begin(kFields), std::end(kFields),
                     [&](const Field& known) { return known.name == given.first; });
    if (field == std::end(kFields)) return concat("the kernel has no field ", given.first);
    if (config.get("algo", kNoId) < 0) return concat(given.first, " needs an algo of 0 or more");
    if (field->bytes == 2 && given.second != static_cast<uint16_t>(given.second)) {
      return concat(given.first, " must be from 0 to ", UINT16_MAX);
    }
  }
  const uint32_t reduction = config.get("reduction");
  if (reduction != lt::kNoReduction && reduction != lt::kReductionInComputeType) {
    return concat("reduction must be ", lt::kNoReduction, " or ", lt::kReductionInComputeType,
                  ", which keep sums in float32 and in a fixed order");
  }
  return "";
}

std::optional<lt::Algorithm> algorithm_of(const Recipe& recipe, const Problem& problem,
                                          lt::Context* context) {
  const lt::Library& library = lt::library();
  const cudaDataType type = data_type(problem);
  lt::Algorithm algorithm = {};
  lt::Status status = library.init_algorithm(context, compute_type(problem), CUDA_R_32F, type, type,
                                             type, type, recipe[0], &algorithm);
  for (size_t i = 1; i < recipe.size() && status == lt::Status::kSuccess; ++i) {
    status = library.set_algorithm(&algorithm, kFields[i].key, &recipe[i], kFields[i].bytes);
  }
  if (status != lt::Status::kSuccess) return std::nullopt;
  return algorithm;
}

cudaDataType data_type(const Problem& problem) {
  if (problem.dtype == DType::kFloat32) return CUDA_R_32F;
  return problem.dtype == DType::kFloat16 ? CUDA_R_16F : CUDA_R_16BF;
}

lt::Compute compute_type(const Problem& problem) {
  return problem.tf32 ? lt::Compute::kTf32 : lt::Compute::kFloat32;
}

}  // namespace paddle_tune::matmul
