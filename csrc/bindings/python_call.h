// What every op's Python function does: view its tensors, read its options and run it.
#pragma once

#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <optional>

#include "bindings/python.h"
#include "bindings/python_tensor.h"
#include "core/call.h"
#include "core/usage.h"

namespace paddle_tune {

using ConfigText = std::optional<std::string_view>;

// Views one call's tensors, and keeps their memory alive while it runs.
class [[gnu::visibility("hidden")]] Views {
 public:
  Tensor input(const char* name, pybind11::handle object) { return keep(view_of(object, name)); }

  std::optional<Tensor> optional(const char* name, pybind11::handle object) {
    return object.is_none() ? std::nullopt : std::optional(input(name, object));
  }

  Tensor output(const char* name, pybind11::handle object) {
    PyTensor view = view_of(object, name);
    if (view.read_only) fail(name, " is read-only, but the op writes to it");
    return keep(std::move(view));
  }

  // A tensor of any dtype, as bytes.
  std::function<void*(size_t)> workspace(pybind11::handle object, int device) {
    if (object.is_none()) return nullptr;
    return [tensor = input("workspace", object), device](size_t needed) {
      const size_t given = tensor.shape.elements() * std::max<int64_t>(tensor.element_bytes(), 1);
      if (given < needed) fail("workspace has ", given, " bytes, but this config needs ", needed);
      if (tensor.device != device || !tensor.is_contiguous() ||
          reinterpret_cast<uintptr_t>(tensor.data) % 16 != 0) {
        fail("workspace must be contiguous, aligned to 16 bytes and on ", device_label(device));
      }
      return tensor.data;
    };
  }

 private:
  Tensor keep(PyTensor view) {
    owners_.at(count_++) = std::move(view.owner);
    return view.tensor;
  }

  std::array<pybind11::object, 8> owners_;
  size_t count_ = 0;
};

inline CallOptions call_options(ConfigText config, uintptr_t stream) {
  if (config && config->empty()) fail("config is empty; pass None to leave the choice to the op");
  return {reinterpret_cast<Stream>(stream), config.value_or(""), nullptr};
}

// Runs an op that picks a config.
template <class Gemm>
void run_dispatched(const CallOptions& options, const Gemm& gemm) {
  const bool uses_table = options.config.empty();
  if (uses_table) refresh_runtime();
  {
    const pybind11::gil_scoped_release release;
    gemm();
  }
  if (uses_table && usage::has_news()) refresh_runtime();
}

}  // namespace paddle_tune
