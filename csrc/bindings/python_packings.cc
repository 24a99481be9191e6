// The packings, and the keys of their GEMMs, in Python.
#include <pybind11/stl.h>

#include "bindings/python.h"
#include "ops/weights/op.h"

namespace py = pybind11;
using namespace py::literals;

namespace paddle_tune {
namespace {

using namespace gemm;

py::tuple tuple_of(const Shape& shape) { return py::cast(shape.to_vector()); }

py::tuple groupsizes(const Packing& packing, bool with_zero_points) {
  py::list sizes;
  if (with_zero_points && packing.zero_points == Packing::ZeroPoints::kNone) return sizes;
  for (const int size : packing.groupsizes) {
    if (size || !with_zero_points) sizes.append(size ? size : -1);
  }
  return sizes;
}

py::tuple layouts(const Packing& packing) {
  py::list names;
  for (const RowLayout layout : {RowLayout::kDense, RowLayout::kOffsets, RowLayout::kMasked}) {
    if (!packing.key_stem(layout).empty()) names.append(name_of(layout));
  }
  return names;
}

py::dict parts(const Packing& packing, const std::vector<int64_t>& shape, int groupsize,
               bool zero_points) {
  const bool has_experts = shape.size() == 3;
  if (!has_experts) check_rank("the weight", shape, 2, "[K, N] or [E, K, N]");
  Variant{&packing, groupsize, zero_points, has_experts ? RowLayout::kOffsets : RowLayout::kDense}
      .checked();
  const Parts all =
      weights::packed_like(nullptr, shape, false, packing, groupsize).parts(zero_points);
  py::dict described;
  const auto add = [&](const char* name, const Part& part) {
    if (part) described[name] = py::make_tuple(tuple_of(part.shape), name_of(part.dtype));
  };
  add("codes", all.codes);
  add("scale", all.scale);
  add("group_scales", all.group_scales);
  add("zero_points", all.zero_points);
  return described;
}

std::string gemm_op(std::string_view packing, int groupsize, bool zero_points,
                    std::string_view layout, int experts, bool fast_accum) {
  const Variant variant = Variant{&packing_named(packing), groupsize, zero_points,
                                  layout_named(layout),    experts,   fast_accum}
                              .checked();
  if (variant.experts < 1) fail("experts is ", experts, ", but must be a count of experts");
  return variant.name();
}

py::object parse_gemm_op(py::str op) {
  // Text from a file can hold lone surrogates.
  const auto it = Variant::named(op.attr("encode")("utf-8", "replace").cast<std::string>());
  if (!it) return py::none();
  return py::dict("packing"_a = it->packing->name,
                  "groupsize"_a = it->groupsize ? it->groupsize : -1,
                  "zero_points"_a = it->zero_points, "layout"_a = name_of(it->layout),
                  "experts"_a = it->experts, "fast_accum"_a = it->fast_accum);
}

}  // namespace

void bind_packings(py::module_& module) {
  py::class_<Packing>(module, "Packing", py::is_final())
      .def_readonly("name", &Packing::name)
      .def_readonly("weight_format", &Packing::weight_format)
      .def_readonly("version", &Packing::version)
      .def_readonly("k_multiple", &Packing::k_multiple)
      .def_readonly("lossy", &Packing::is_lossy)
      .def_property_readonly("packs_codes_apart", &Packing::packs_codes_apart)
      .def_property_readonly("input_format",
                             [](const Packing& it) { return it.takes_fp8 ? "fp8" : "16bit"; })
      .def_property_readonly("element",
                             [](const Packing& it) {
                               constexpr const char* kNames[] = {"int4", "int8", "e2m1", "e4m3"};
                               return kNames[static_cast<int>(it.element)];
                             })
      .def_property_readonly("bits", &Packing::bits)
      .def_property_readonly("groupsizes", [](const Packing& it) { return groupsizes(it, false); })
      .def_property_readonly("zero_point_groupsizes",
                             [](const Packing& it) { return groupsizes(it, true); })
      .def_property_readonly("layouts", &layouts)
      .def("parts", &parts, "shape"_a, "groupsize"_a, "zero_points"_a = false)
      .def(
          "shape_of",
          [](const Packing& it, const std::vector<int64_t>& codes) {
            return tuple_of(unpacked_shape(it, codes, "codes"));
          },
          "codes_shape"_a);
  py::dict all;
  for (const Packing& it : packings())
    all[it.name.c_str()] = py::cast(&it, py::return_value_policy::reference);
  module.attr("PACKINGS") = all;
  module.def("gemm_op", &gemm_op, "packing"_a, "groupsize"_a, "zero_points"_a = false,
             "layout"_a = "dense", "experts"_a = 1, "fast_accum"_a = false);
  module.def("parse_gemm_op", &parse_gemm_op, "op"_a);
}

}  // namespace paddle_tune
