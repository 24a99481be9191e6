// Python's tensors as the core's views.
#pragma once

#include <pybind11/pybind11.h>

#include "core/tensor.h"

namespace paddle_tune {

// _core.Tensor.
struct [[gnu::visibility("hidden")]] PyTensor {
  Tensor tensor;
  pybind11::object owner;
  bool read_only = false;
};

// Takes a _core.Tensor, a NumPy array or any DLPack object. Errors call it `name`.
PyTensor view_of(pybind11::handle object, const char* name = "the tensor");

}  // namespace paddle_tune
