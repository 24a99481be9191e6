// An op's one description: its tensors, attributes and outputs, and the function that runs it.
// Every binding is generic over these. An op keeps its arguments in a struct, and names them:
//
//   const Schema::Registration registration = Describe<Operands>("gather_rows", run)
//       .input("x", &Operands::x)
//       .input("index", &Operands::index)
//       .output("out", &Operands::out, output_shape, &Operands::x)
//       .tuned();
//
// Saved Paddle programs hold an op's name, the order of its inputs, and its attributes' names and
// types. So a released op gains no input or attribute: describe it again under a new name.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/call.h"
#include "core/tensor.h"

namespace paddle_tune {

struct Parameter {
  enum class Kind { kInput, kOptional, kWritten, kOutput, kAttribute, kOutputDType };
  using Slot = std::variant<Tensor*, std::optional<Tensor>*, bool*, int*, int64_t*, float*,
                            std::string*, Shape*, DType*>;

  const char* name;
  Kind kind;
  std::function<Slot(void* operands)> slot;
  bool takes_strides = false;       // Else a binding may copy a strided input.
  std::vector<DType> choices = {};  // Of a kOutputDType.
  // Of a kOutput. Inference may know only shapes, with unknown sizes, or only dtypes.
  std::function<Shape(const void* operands)> shape = {};
  std::function<std::string_view(const void* operands)> dtype = {};
};

struct Schema {
  // Adds an op to all(), when the library loads.
  struct Registration {
    Registration(Schema schema);
  };
  static const std::vector<Schema>& all();

  std::string name;
  std::vector<Parameter> parameters;  // As declared, which is their order in _core's function.
  // A framework's op takes the inputs, the attributes and, if tuned, a config.
  std::vector<Parameter> inputs, attributes, outputs;
  bool tuned = false;             // It takes a config.
  bool looks_up_configs = false;  // Also true of an op that is made of tuned ones.
  bool on_host = false;           // It takes only tensors on the CPU, so a framework moves them.
  // Paddle copies every registered op's description at each eager call, so it gets no spare ones.
  bool in_paddle = true;
  std::shared_ptr<void> (*make_operands)() = nullptr;
  std::function<void(void* operands, const CallOptions&)> run;
};

// One call's arguments, which a binding fills in. Attributes start at their defaults.
class Call {
 public:
  explicit Call(const Schema& schema) : schema_(schema), operands_(schema.make_operands()) {}

  // Also marks an optional tensor as given.
  Tensor& tensor(const Parameter& parameter);
  Parameter::Slot slot(const Parameter& parameter) { return parameter.slot(operands_.get()); }

  Shape shape_of(const Parameter& output) const { return output.shape(operands_.get()); }
  std::string_view dtype_of(const Parameter& output) const { return output.dtype(operands_.get()); }
  void run(const CallOptions& options) { schema_.run(operands_.get(), options); }

 private:
  const Schema& schema_;
  std::shared_ptr<void> operands_;
};

template <class Operands>
class Describe {
  using Kind = Parameter::Kind;

 public:
  // `run` checks everything, outputs included, and launches.
  Describe(const char* name, std::function<void(Operands&, const CallOptions&)> run) {
    schema_.name = name;
    schema_.make_operands = []() -> std::shared_ptr<void> { return std::make_shared<Operands>(); };
    schema_.run = [run](void* operands, const CallOptions& options) {
      run(*static_cast<Operands*>(operands), options);
    };
  }

  Describe& input(const char* name, Tensor Operands::* member) {
    return add(name, Kind::kInput, member);
  }
  Describe& input(const char* name, std::optional<Tensor> Operands::* member) {
    return add(name, Kind::kOptional, member);
  }
  Describe& strided_input(const char* name, Tensor Operands::* member) {
    input(name, member).last().takes_strides = true;
    return *this;
  }
  // A tensor that the caller gives, and the op writes to.
  Describe& written(const char* name, Tensor Operands::* member) {
    add(name, Kind::kWritten, member).last().takes_strides = true;  // A copy would lose the result.
    return *this;
  }

  // A bool, int, int64_t, float, std::string or Shape.
  template <class Member>
  Describe& attribute(const char* name, Member member) {
    return add(name, Kind::kAttribute, member);
  }
  // Lets a framework's caller choose an output's dtype. `run` goes by the output itself.
  Describe& dtype_choice(const char* name, DType Operands::* member, std::vector<DType> choices) {
    add(name, Kind::kOutputDType, member).last().choices = std::move(choices);
    return *this;
  }

  // `dtype` is a DType, or the member of a dtype_choice, or that of an input to follow.
  template <class Rule>
  Describe& output(const char* name, Tensor Operands::* member, Shape (*shape)(const Operands&),
                   Rule dtype) {
    Parameter& output = add(name, Kind::kOutput, member).last();
    output.shape = [shape](const void* all) { return shape(*static_cast<const Operands*>(all)); };
    output.dtype = [dtype](const void* all) {
      return dtype_name(*static_cast<const Operands*>(all), dtype);
    };
    return *this;
  }

  Describe& tuned() {
    schema_.tuned = true;
    return looks_up_configs();
  }
  Describe& looks_up_configs() {
    schema_.looks_up_configs = true;
    return *this;
  }
  Describe& on_host() {
    schema_.on_host = true;
    return *this;
  }
  Describe& not_in_paddle() {
    schema_.in_paddle = false;
    return *this;
  }

  operator Schema::Registration() const { return {schema_}; }

 private:
  template <class Member>
  Describe& add(const char* name, Kind kind, Member member) {
    const auto slot = [member](void* all) { return &(static_cast<Operands*>(all)->*member); };
    schema_.parameters.push_back({name, kind, slot});
    return *this;
  }
  Parameter& last() { return schema_.parameters.back(); }

  static std::string_view dtype_name(const Operands&, DType dtype) { return name_of(dtype); }
  static std::string_view dtype_name(const Operands& operands, DType Operands::* choice) {
    return name_of(operands.*choice);
  }
  static std::string_view dtype_name(const Operands& operands, Tensor Operands::* input) {
    return (operands.*input).dtype_name();
  }

  Schema schema_;
};

}  // namespace paddle_tune
