#include "core/heuristic.h"

#include <algorithm>

#include "core/error.h"

namespace paddle_tune::heuristic {

std::vector<Prediction> rank(const SearchSpace& space) {
  std::vector<Prediction> ranked;
  for (Config& config : space.candidates()) {
    const double microseconds = space.cost(config).total();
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
