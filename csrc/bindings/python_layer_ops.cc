// The ops of a model's other layers in Python: matmul, mixed_mm and gather_rows.
#include "bindings/python_call.h"
#include "ops/gather_rows/op.h"
#include "ops/matmul/op.h"
#include "ops/mixed_mm/op.h"

namespace py = pybind11;

namespace paddle_tune {
namespace {

void matmul_gemm(py::handle a, py::handle b, py::handle out, py::handle bias, bool tf32,
                 ConfigText config, py::handle workspace, uintptr_t stream) {
  Views views;
  const matmul::Operands operands{views.input("a", a), views.input("b", b),
                                  views.optional("bias", bias), tf32};
  const Tensor result = views.output("out", out);
  CallOptions options = call_options(config, stream);
  options.allocate_workspace = views.workspace(workspace, result.device);
  run_dispatched(options, [&] { matmul::gemm(operands, result, options); });
}

void mixed_gemm(py::handle a, py::handle b, py::handle out, py::handle scale, ConfigText config,
                uintptr_t stream) {
  Views views;
  const mixed_mm::Operands operands{views.input("a", a), views.input("b", b),
                                    views.optional("scale", scale)};
  const Tensor result = views.output("out", out);
  const CallOptions options = call_options(config, stream);
  run_dispatched(options, [&] { mixed_mm::gemm(operands, result, options); });
}

void gather(py::handle x, py::handle index, py::handle out, ConfigText config, uintptr_t stream) {
  Views views;
  const gather_rows::Operands operands{views.input("x", x), views.input("index", index)};
  const Tensor result = views.output("out", out);
  const CallOptions options = call_options(config, stream);
  run_dispatched(options, [&] { gather_rows::gather(operands, result, options); });
}

}  // namespace

void bind_layer_ops(py::module_& module) {
  using namespace py::literals;
  const py::arg_v config = "config"_a = py::none(), stream = "stream"_a = 0;
  module.def("matmul", &matmul_gemm, "a"_a, "b"_a, "out"_a, py::kw_only(), "bias"_a = py::none(),
             "tf32"_a = false, config, "workspace"_a = py::none(), stream);
  module.def("mixed_mm", &mixed_gemm, "a"_a, "b"_a, "out"_a, py::kw_only(), "scale"_a = py::none(),
             config, stream);
  module.def("gather_rows", &gather, "x"_a, "index"_a, "out"_a, py::kw_only(), config, stream);
}

}  // namespace paddle_tune
