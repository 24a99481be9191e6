// How _core calls a framework's binding without that framework's dispatch. _core reads Python's
// attributes, and the binding its tensors, so the binding builds without Python's headers.
#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "core/schema.h"

struct _object;  // PyObject

namespace paddle_tune {

struct DirectCall {
  const Schema& schema;
  Call& call;  // With its attributes set.
  std::string_view config;
  void (*without_gil)(const std::function<void()>&);
  std::vector<_object*> inputs = {};   // Null for an absent one.
  std::vector<_object*> outputs = {};  // New references.
};

// False leaves the call to the framework.
using DirectEntry = bool (*)(DirectCall&);

}  // namespace paddle_tune
