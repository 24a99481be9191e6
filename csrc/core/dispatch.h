// Runs any op on the right kernel family and config. An op describes itself by a struct:
//
//   using Problem, Args;                              Problem has m, n and k.
//   static const std::vector<const Family*>& families(const Problem&);
//   static void check_device(const DeviceInfo&, const Problem&);    Throws if no family runs there.
//   static Keys<Problem> keys();                      How keys spell its variants.
//   static void check_sizes(const Problem&);          Throws for a key that it cannot take.
//   static int64_t last_bucket(const Problem&);       Optional. See SearchSpace::last_bucket.
#pragma once

#include <iterator>
#include <optional>
#include <type_traits>

#include "core/call.h"
#include "core/choice.h"
#include "core/error.h"
#include "core/keys.h"
#include "core/search_space.h"
#include "core/workspace.h"

namespace paddle_tune {

template <class Op, class = void>
inline constexpr bool kHasLastBucket = false;
template <class Op>
inline constexpr bool kHasLastBucket<Op, std::void_t<decltype(&Op::last_bucket)>> = true;

template <class Op>
class Dispatcher {
  using Problem = typename Op::Problem;
  using Args = typename Op::Args;
  using Family = Backend<Problem, Args>;
  using OpKeys = decltype(Op::keys());

 public:
  // One call's family and config, and the workspace that they need. Keeps the device current.
  class Launcher {
   public:
    // An op of several launches makes all its launchers first, on one `shared` workspace.
    Launcher(const Problem& problem, int device, const CallOptions& options,
             Workspace* shared = nullptr)
        : device_(device_info(device)),
          own_(device, options),
          workspace_(shared ? *shared : own_),
          stream_(options.stream),
          choice_(options.config.empty() ? choose(problem, device_)
                                         : force(options.config, problem, device_)),
          config_(config_at(choice_->ranges, problem.m)),
          family_(*family_of(config_, problem)),
          part_(workspace_.reserve(family_.workspace_bytes(config_, problem))) {
      if (!shared) workspace();
    }

    const Config& config() const { return config_; }
    void* workspace() const { return workspace_.data(part_); }
    void launch(const Args& args) const { family_.launch(config_, args, device_, stream_); }

   private:
    const DeviceInfo& device_;
    Workspace own_;
    Workspace& workspace_;
    Stream stream_;
    std::shared_ptr<const Choice> choice_;
    const Config& config_;
    const Family& family_;
    Workspace::Part part_;
  };

  // Makes the op's keys known. Each op has one, at namespace scope.
  struct Registration : SearchSpace::Registration {
    Registration() : SearchSpace::Registration(search_space) {
      if constexpr (std::is_base_of_v<KeyFormat, OpKeys>) KeyFormat::all().push_back(&keys());
    }
  };

 private:
  static const OpKeys& keys() {
    static const OpKeys keys = Op::keys();
    return keys;
  }

  static std::unique_ptr<SearchSpace> search_space(const TuningKey& key, const DeviceInfo& device) {
    const std::optional<Problem> problem = keys().problem_of(key);
    if (!problem) return nullptr;
    Op::check_sizes(*problem);
    return std::make_unique<Space>(*problem, device);
  }

  class Space final : public SearchSpace {
   public:
    Space(const Problem& problem, const DeviceInfo& device)
        : SearchSpace({keys().name(problem), problem.m, problem.n, problem.k}, device),
          problem_(problem) {
      Op::check_device(device, problem);
    }

    std::string variant() const override { return keys().name_without_experts(problem_); }
    int groups() const override { return keys().experts(problem_); }

    int64_t last_bucket() const override {
      if constexpr (kHasLastBucket<Op>) return Op::last_bucket(problem_);
      return kLadder.back();
    }

    std::vector<Config> candidates() const override {
      const PruningFor pruning(device());
      std::vector<Config> all;
      for (const Family* family : Op::families(problem_)) {
        if (!family->runs_on(device())) continue;
        std::vector<Config> own = family->candidates(problem_, device());
        std::move(own.begin(), own.end(), std::back_inserter(all));
      }
      return all;
    }

    std::string why_unusable(const Config& config) const override {
      const Family* family = family_of(config, problem_);
      if (!family) return concat("this build has no kernel '", config.kernel, "' for the op");
      if (!family->runs_on(device())) return "its kernel is for another kind of device";
      return family->why_unusable(config, problem_, device());
    }

    Cost cost(const Config& config) const override {
      return family_of(config, problem_)->cost(config, problem_, device()).on(device());
    }

    size_t workspace_bytes(const Config& config) const override {
      return family_of(config, problem_)->workspace_bytes(config, problem_);
    }

   private:
    Problem problem_;
  };

  static const Family* family_of(const Config& config, const Problem& problem) {
    for (const Family* family : Op::families(problem)) {
      if (family->kernel() == config.kernel) return family;
    }
    return nullptr;
  }

  static std::shared_ptr<const Choice> choose(Problem problem, const DeviceInfo& device) {
    static Choices choices;
    problem.m = m_range_end(problem.m);
    const ChoiceKey key{keys().id(problem), problem.m, problem.n, problem.k, device.index};
    std::shared_ptr<const Choice> choice = choices.find(key);
    if (!choice) choice = choices.make(key, Space(problem, device));
    count_call(*choice);
    return choice;
  }

  static std::shared_ptr<const Choice> force(std::string_view text, const Problem& problem,
                                             const DeviceInfo& device) {
    auto choice = std::make_shared<Choice>();
    choice->ranges = one_range(Space(problem, device).usable_config(text));
    return choice;
  }
};

}  // namespace paddle_tune
