// The table, and the core's ties to paddle_tune.runtime.
#include <pybind11/stl.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <tuple>

#include "bindings/python.h"
#include "core/choice.h"
#include "core/table.h"
#include "core/usage.h"

namespace py = pybind11;

namespace paddle_tune {
namespace {

// The variables as the runtime last applied them; empty until it has. The GIL guards it.
std::map<std::string, std::string> applied_environment;

// Asked before every op, and several times faster here than through os.environ.
bool needs_refresh() {
  const auto changed = [](const auto& variable) {
    const char* const value = std::getenv(variable.first.c_str());
    return variable.second != (value ? value : "");
  };
  return usage::has_news() || applied_environment.empty() ||
         std::any_of(applied_environment.begin(), applied_environment.end(), changed);
}

void watch_environment(std::map<std::string, std::string> applied) {
  applied_environment = std::move(applied);
  forget_choices();
}

// A static graph runs on threads that must not wait for the GIL, so the main thread is asked.
void schedule_news() {
  const auto deliver = [](void*) {
    try {
      if (usage::has_news()) call_runtime("deliver_news");
      return 0;
    } catch (py::error_already_set& error) {
      error.restore();
      return -1;
    }
  };
  Py_AddPendingCall(deliver, nullptr);
}

// A file can hold lone surrogates, which are no reason to refuse its other entries.
std::string utf8(py::handle text) {
  const auto bytes =
      py::reinterpret_steal<py::bytes>(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "replace"));
  if (!bytes) throw py::error_already_set();
  return bytes;
}

std::vector<table::Entry> entries_of(const py::iterable& rows) {
  std::vector<table::Entry> entries;
  for (const py::handle row : rows) {
    const auto [key, device, config] = row.cast<std::tuple<py::handle, py::handle, py::handle>>();
    entries.push_back({utf8(key), utf8(device), utf8(config)});
  }
  return entries;
}

py::list keys_and_devices(const std::vector<usage::Miss>& misses) {
  py::list pairs;
  for (const auto& [cell, device] : misses) pairs.append(py::make_tuple(cell.key(), device));
  return pairs;
}

}  // namespace

void call_runtime(const char* function) {
  py::module_::import("paddle_tune.runtime").attr(function)();
}

void refresh_runtime() {
  if (needs_refresh()) call_runtime("refresh");
}

void bind_table(py::module_& module) {
  using namespace py::literals;
  module.def("set_table", [](py::iterable rows) { table::replace(entries_of(rows)); }, "entries"_a);
  module.def("add_entries", [](py::iterable rows) { table::add(entries_of(rows)); }, "entries"_a);
  module.def("set_strict", &set_strict, "strict"_a);
  module.def("counters", [] {
    const auto [hits, misses] = usage::counts();
    return py::dict("hits"_a = hits, "misses"_a = misses, "entries"_a = table::size());
  });
  module.def("reset_counters", [] {
    usage::reset();
    forget_choices();
  });
  module.def("missed_cells", [] { return keys_and_devices(usage::misses()); });
  module.def("watch_environment", &watch_environment, "applied"_a);
  module.def("needs_refresh", &needs_refresh);
  module.def("take_news", [] {
    const usage::News news = usage::take_news();
    return py::make_tuple(news.warnings, keys_and_devices(news.misses));
  });

  usage::set_listener(schedule_news);
  py::module_::import("atexit").attr("register")(py::cpp_function([] {
    usage::set_listener(nullptr);
    if (usage::has_news()) call_runtime("deliver_news");
  }));
}

}  // namespace paddle_tune
