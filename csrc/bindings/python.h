// The parts of the pybind11 module.
#pragma once

#include <pybind11/pybind11.h>

#include <string_view>
#include <vector>

namespace paddle_tune {

void bind_tensor(pybind11::module_& module);
void bind_ops(pybind11::module_& module);
void bind_cells(pybind11::module_& module);
void bind_heuristic(pybind11::module_& module);
void bind_table(pybind11::module_& module);
void bind_measure(pybind11::module_& module);

// A call's arguments in the order of `names`, with null for those left out.
std::vector<pybind11::handle> by_position(std::string_view function,
                                          const std::vector<std::string_view>& names,
                                          const pybind11::args& positional,
                                          const pybind11::kwargs& keywords);

// Passes on the core's news, and each watched environment variable that has changed.
void refresh_runtime();
void refresh_heuristic();  // Only PADDLE_TUNE_HEURISTIC.

}  // namespace paddle_tune
