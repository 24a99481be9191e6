#include "bindings/python_arguments.h"

#include <algorithm>

namespace py = pybind11;

namespace paddle_tune {
namespace {

// In the order of Parameter::Slot, and then those that share a slot's type.
enum Type {
  kTensor,
  kOptional,
  kBool,
  kInt,
  kInt64,
  kFloat,
  kText,
  kSizes,
  kDType,
  kWritten,
  kConfig
};
constexpr const char* kTypeNames[] = {"tensor", "optional", "bool",  "int",     "int",   "float",
                                      "text",   "sizes",    "dtype", "written", "config"};
static_assert(kWritten == std::variant_size_v<Parameter::Slot>);

struct Argument {
  const char* name;
  Type type;
  std::vector<std::string_view> choices;
};

std::vector<Argument> arguments_of(const Schema& schema) {
  Call call(schema);
  std::vector<Argument> arguments;
  for (const auto* parameters : {&schema.inputs, &schema.attributes}) {
    for (const Parameter& it : *parameters) {
      const bool written = it.kind == Parameter::Kind::kWritten;
      arguments.push_back({it.name, written ? kWritten : Type(call.slot(it).index()), {}});
      for (const DType dtype : it.choices) arguments.back().choices.push_back(name_of(dtype));
    }
  }
  if (schema.tuned) arguments.push_back({"config", kConfig, {}});
  return arguments;
}

bool is_plain(const Argument& argument, PyObject* value, py::handle tensor_types) {
  int overflow = 0;
  switch (argument.type) {
    case kBool:
      return PyBool_Check(value);
    case kInt:
    case kInt64: {
      if (!PyLong_CheckExact(value)) return false;
      const long number = PyLong_AsLongAndOverflow(value, &overflow);
      return !overflow && number == static_cast<int32_t>(number);
    }
    case kFloat:
      return PyFloat_CheckExact(value);
    case kSizes:
      return PyList_CheckExact(value);
    case kDType:
      return PyUnicode_CheckExact(value) &&
             std::any_of(argument.choices.begin(), argument.choices.end(), [value](auto name) {
               return PyUnicode_CompareWithASCIIString(value, name.data()) == 0;
             });
    case kText:
    case kConfig:
      return PyUnicode_CheckExact(value);
    default:
      return value == Py_None ? argument.type == kOptional : py::isinstance(value, tensor_types);
  }
}

}  // namespace

std::vector<py::handle> by_position(std::string_view function,
                                    const std::vector<std::string_view>& names,
                                    const py::args& positional, const py::kwargs& keywords) {
  if (positional.size() > names.size()) {
    fail<TypeError>(function, "() takes at most ", names.size(), " arguments");
  }
  std::vector<py::handle> given(names.size());
  std::copy(positional.begin(), positional.end(), given.begin());
  for (const auto& [key, value] : keywords) {
    const auto name = converted<std::string_view>("a keyword", key);
    const size_t index = std::find(names.begin(), names.end(), name) - names.begin();
    if (index == names.size()) fail<TypeError>(function, "() has no argument ", name);
    if (given[index]) fail<TypeError>(function, "() got ", name, " twice");
    given[index] = value;
  }
  return given;
}

py::list describe_arguments(const Schema& schema) {
  py::list described;
  for (const auto& [name, type, choices] : arguments_of(schema)) {
    described.append(py::make_tuple(name, kTypeNames[type], py::tuple(py::cast(choices))));
  }
  return described;
}

py::object shortcut(const Schema& schema, py::tuple tensor_types) {
  return py::cpp_function(
      [arguments = arguments_of(schema), tensor_types](py::tuple given) -> py::object {
        if (given.size() != arguments.size()) return py::none();
        py::tuple plain(given.size());
        for (size_t i = 0; i < arguments.size(); ++i) {
          py::object value = given[i];
          if (arguments[i].type == kConfig && value.is_none()) value = py::str();
          if (!is_plain(arguments[i], value.ptr(), tensor_types)) return py::none();
          plain[i] = value;
        }
        return std::move(plain);
      });
}

}  // namespace paddle_tune
