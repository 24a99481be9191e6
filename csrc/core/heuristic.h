// Ranks a cell's configs by predicted time.
#pragma once

#include <vector>

#include "core/search_space.h"

namespace paddle_tune::heuristic {

struct Prediction {
  Config config;
  double microseconds;
};

// Every candidate, best first. Never empty.
std::vector<Prediction> rank(const SearchSpace& space);

}  // namespace paddle_tune::heuristic
