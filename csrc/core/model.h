// A learned prediction of a config's time, in two stages. docs/formats.md describes its file.
//
// The first rescales the terms of the family's Cost by the config's traits. The terms already
// count waves, so this carries over to shapes that were never timed. The second, a sum of small
// trees, corrects what is left.
#pragma once

#include <array>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/search_space.h"

namespace paddle_tune::heuristic {

// "", "wgmma", "wgmma tile_n=128 tile_m=16", and one like "wgmma split_k=4" for each other field.
std::vector<std::string> traits_of(const Config& config);

// Trees may also split on "config.FIELD", which is 0 if absent, and on "kernel.NAME", 0 or 1.
std::vector<std::string> built_in_features();

class Model {
 public:
  enum Term { kCompute, kMemory, kCache, kOverhead, kFixed, kOverlap, kTerms };
  using Logs = std::array<double, kTerms>;  // Of the factor on each term.

  // The trees' nodes come in preorder. A split has a feature's index and a threshold, up to which
  // it goes left; a leaf has -1 and the logarithm of its factor. Throws a ValueError if malformed.
  Model(std::unordered_map<std::string, Logs> corrections, const std::vector<std::string>& features,
        const std::vector<int>& node_features, const std::vector<float>& node_values);

  // These take usable configs.
  std::vector<float> features(const SearchSpace& space, const Config& config) const;
  double microseconds(const SearchSpace& space, const Config& config) const;

 private:
  struct Feature {
    enum { kBuiltIn, kField, kKernel } kind;
    std::string name;
    size_t index;  // If built in.
  };
  struct Node {
    int feature;
    float value;
    int right;  // The left child is the next node.
  };
  struct Estimate;

  Estimate first_stage(const SearchSpace& space, const Config& config) const;
  std::vector<float> features(const SearchSpace& space, const Config& config,
                              const Estimate& estimate) const;

  std::unordered_map<std::string, Logs> corrections_;
  std::vector<Feature> features_;
  std::vector<Node> nodes_;
  std::vector<int> roots_;
};

}  // namespace paddle_tune::heuristic
