// The op part of an op-config key, such as "scaled_gemm_f8_i4_f16.g128.zeros": a stem, then a
// suffix for each typed field of the op's variant. This is its one printer and its one parser.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/cell.h"
#include "core/tensor.h"

namespace paddle_tune {

// A variant's fields, whatever the op. Each value is an index into `options`, or a count.
class KeyFormat {
 public:
  using Label = std::variant<bool, int, std::string>;  // How Python spells a value.
  using Values = std::vector<int>;

  struct Option {
    Label label;
    std::string suffix;
    std::string stem;  // Replaces the op's, unless empty.
  };
  struct Field {
    const char* name;
    std::vector<Option> options;  // None for the count of experts, which keys spell ".e32".
    bool is_dtype = false;
  };

  static std::vector<const KeyFormat*>& all();
  virtual ~KeyFormat() = default;

  const std::string& family() const { return family_; }
  const std::vector<Field>& fields() const { return fields_; }
  // From a label for each field; one left out is its first option. Throws for no variant's.
  std::string name_of(const std::vector<std::optional<Label>>& labels) const;

 protected:
  KeyFormat(const char* family, const char* stem) : family_(family), stem_(stem) {}

  std::string print(const Values& values) const;  // Leaves out a count of 0.
  std::optional<Values> parse(const std::string& text) const;
  // Those of the variant that a call with these values gets. Throws if there is none.
  virtual Values settled(const Values& values) const = 0;

  std::vector<Field> fields_;

 private:
  std::string family_, stem_;
};

// Ties the fields to members of an op's Problem. Python prints keys with _core.<family>_op(...).
template <class Problem>
class Keys final : public KeyFormat {
 public:
  template <class Value>
  struct Spelling {
    Value value;
    Label label;
    std::string suffix = "", stem = "";
  };

  // `base` has the members that are the same for every variant.
  Keys(const char* family, const char* stem, Problem base = {})
      : KeyFormat(family, stem), base_(base) {}

  // Of options with one value, the later ones are only other labels for it.
  template <class Value>
  Keys& choice(const char* name, Value Problem::* member, std::vector<Spelling<Value>> options) {
    fields_.push_back({name, {}});
    for (const auto& it : options) fields_.back().options.push_back({it.label, it.suffix, it.stem});
    const auto get = [=](const Problem& problem) {
      int index = 0;
      while (options.at(index).value != problem.*member) ++index;
      return index;
    };
    members_.push_back({get, [=](Problem& it, int index) { it.*member = options[index].value; }});
    return *this;
  }

  Keys& flag(const char* name, bool Problem::* member, const char* suffix) {
    return choice(name, member, {{false, false}, {true, true, suffix}});
  }

  Keys& dtype(const char* name, DType Problem::* member, std::initializer_list<DType> dtypes) {
    std::vector<Spelling<DType>> options;
    for (const DType dtype : dtypes) {
      const std::string label(paddle_tune::name_of(dtype));
      options.push_back({dtype, label, '.' + label});
    }
    choice(name, member, options).fields_.back().is_dtype = true;
    return *this;
  }

  // `is_grouped` tells the variants that have experts, if not all do.
  Keys& experts(const char* name, int Problem::* member,
                bool (*is_grouped)(const Problem&) = nullptr) {
    experts_ = member;
    fields_.push_back({name, {}});
    members_.push_back(
        {[=](const Problem& it) { return !is_grouped || is_grouped(it) ? it.*member : 0; },
         [=](Problem& it, int count) { it.*member = count ? count : 1; }});
    return *this;
  }

  // `settle` clears fields that mean nothing beside the others, or throws a ValueError.
  Keys& settled_by(void (*settle)(Problem&)) {
    settle_ = settle;
    return *this;
  }

  std::string name(const Problem& problem) const { return print(values_of(problem)); }
  int experts(const Problem& problem) const { return experts_ ? problem.*experts_ : 1; }

  std::string name_without_experts(Problem problem) const {
    if (experts_) problem.*experts_ = 0;
    return name(problem);
  }

  // A number for each name, so that a call builds no string.
  int64_t id(const Problem& problem) const {
    int64_t id = 0;
    for (size_t i = 0; i < fields_.size(); ++i) {
      const int64_t options = fields_[i].options.size();
      id = id * (options ? options : int64_t{1} << 31) + members_[i].get(problem);
    }
    return id;
  }

  // None for another op's cell.
  std::optional<Problem> problem_of(const Cell& cell) const {
    const std::optional<Values> values = parse(cell.op);
    if (!values) return std::nullopt;
    Problem problem = variant_of(*values);
    problem.m = cell.m;
    problem.n = cell.n;
    problem.k = cell.k;
    return problem;
  }

 private:
  struct Member {
    std::function<int(const Problem&)> get;
    std::function<void(Problem&, int)> set;
  };

  Values values_of(const Problem& problem) const {
    Values values;
    for (const Member& member : members_) values.push_back(member.get(problem));
    return values;
  }

  Problem variant_of(const Values& values) const {
    Problem problem = base_;
    for (size_t i = 0; i < values.size(); ++i) members_[i].set(problem, values[i]);
    if (settle_) settle_(problem);
    return problem;
  }

  Values settled(const Values& values) const override { return values_of(variant_of(values)); }

  Problem base_;
  std::vector<Member> members_;
  int Problem::* experts_ = nullptr;
  void (*settle_)(Problem&) = nullptr;
};

}  // namespace paddle_tune
