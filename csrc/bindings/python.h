// The parts of the pybind11 module.
#pragma once

#include <pybind11/pybind11.h>

namespace paddle_tune {

void bind_tensor(pybind11::module_& module);
void bind_fp8_ops(pybind11::module_& module);
void bind_layer_ops(pybind11::module_& module);
void bind_cells(pybind11::module_& module);
void bind_heuristic(pybind11::module_& module);
void bind_table(pybind11::module_& module);
void bind_measure(pybind11::module_& module);

// Calls a function of paddle_tune.runtime.
void call_runtime(const char* function);

// Has paddle_tune.runtime apply a changed environment and pass on the core's news, if need be.
void refresh_runtime();

}  // namespace paddle_tune
