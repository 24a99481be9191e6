#include "core/schema.h"

namespace paddle_tune {
namespace {

std::vector<Schema>& registered() {
  static std::vector<Schema> schemas;
  return schemas;
}

}  // namespace

const std::vector<Schema>& Schema::all() { return registered(); }

Schema::Registration::Registration(Schema schema) {
  using Kind = Parameter::Kind;
  for (const Parameter& parameter : schema.parameters) {
    if (parameter.kind == Kind::kOutput) {
      schema.outputs.push_back(parameter);
    } else if (parameter.kind == Kind::kAttribute || parameter.kind == Kind::kOutputDType) {
      schema.attributes.push_back(parameter);
    } else {
      schema.inputs.push_back(parameter);
    }
  }
  registered().push_back(std::move(schema));
}

Tensor& Call::tensor(const Parameter& parameter) {
  if (parameter.kind != Parameter::Kind::kOptional) return *std::get<Tensor*>(slot(parameter));
  return std::get<std::optional<Tensor>*>(slot(parameter))->emplace();
}

}  // namespace paddle_tune
