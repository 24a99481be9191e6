// Python's arguments against a schema's.
#pragma once

#include <pybind11/stl.h>

#include "core/schema.h"

namespace paddle_tune {

template <class Value>
Value converted(const char* name, pybind11::handle object) {
  try {
    return object.cast<Value>();
  } catch (const pybind11::cast_error&) {
    fail<TypeError>(name, " cannot be ", std::string(pybind11::repr(object)));
  }
}

// A call's arguments in the order of `names`, with null for those left out.
std::vector<pybind11::handle> by_position(std::string_view function,
                                          const std::vector<std::string_view>& names,
                                          const pybind11::args& positional,
                                          const pybind11::kwargs& keywords);

// Op.arguments and Op.shortcut; see _core.pyi.
pybind11::list describe_arguments(const Schema& schema);
pybind11::object shortcut(const Schema& schema, pybind11::tuple tensor_types);

}  // namespace paddle_tune
