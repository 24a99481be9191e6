#include "core/heuristic.h"

#include <algorithm>

#include "core/error.h"
#include "core/state_lock.h"

namespace paddle_tune::heuristic {
namespace {

Models loaded;

std::shared_ptr<const Model> model_for(const SearchSpace& space) {
  const auto lock = lock_state();
  const auto found = loaded.find({space.variant(), space.device().compute_capability});
  return found == loaded.end() ? nullptr : found->second;
}

}  // namespace

void set_models(Models models) {
  const auto lock = lock_state();
  loaded.swap(models);
}

std::vector<Prediction> rank(const SearchSpace& space) {
  const std::shared_ptr<const Model> model = model_for(space);
  std::vector<Prediction> ranked;
  for (Config& config : space.candidates()) {
    const double microseconds =
        model ? model->microseconds(space, config) : space.cost(config).total();
    ranked.push_back({std::move(config), microseconds});
  }
  if (ranked.empty()) {
    fail("this build has no kernel for ", space.cell().key(), " on ", space.device().name);
  }
  std::stable_sort(ranked.begin(), ranked.end(), [](const Prediction& a, const Prediction& b) {
    return a.microseconds < b.microseconds;
  });
  return ranked;
}

}  // namespace paddle_tune::heuristic
