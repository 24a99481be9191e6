// The fp8 GEMMs and their quantisers in Python.
#include "bindings/python_call.h"
#include "ops/fp8_block/op.h"
#include "ops/fp8int4/op.h"
#include "ops/fp8int4/weights.h"
#include "ops/quantize_fp8/op.h"

namespace py = pybind11;

namespace paddle_tune {
namespace {

void fp8int4_gemm(py::handle x, py::handle weight, py::handle scale, py::handle out,
                  py::handle zero_points, py::handle bias, py::handle x_scale, int groupsize,
                  float out_scale, bool fast_accum, ConfigText config, py::handle workspace,
                  uintptr_t stream) {
  Views views;
  const fp8int4::Operands operands{views.input("x", x),
                                   views.input("weight", weight),
                                   views.input("scale", scale),
                                   views.optional("zero_points", zero_points),
                                   views.optional("bias", bias),
                                   views.optional("x_scale", x_scale),
                                   groupsize,
                                   out_scale,
                                   fast_accum};
  const Tensor result = views.output("out", out);
  CallOptions options = call_options(config, stream);
  options.allocate_workspace = views.workspace(workspace, result.device);
  run_dispatched(options, [&] { fp8int4::gemm(operands, result, options); });
}

void block_gemm(fp8_block::Layout layout, py::handle lhs, py::handle lhs_scales, py::handle rhs,
                py::handle rhs_scales, py::handle out, py::handle routing, int64_t expected_m,
                const CallOptions& options) {
  Views views;
  const char* const routing_name = layout == fp8_block::Layout::kMasked ? "masked_m" : "m_indices";
  const fp8_block::Operands operands{layout,
                                     views.input("lhs", lhs),
                                     views.input("lhs scales", lhs_scales),
                                     views.input("rhs", rhs),
                                     views.input("rhs scales", rhs_scales),
                                     routing ? views.input(routing_name, routing) : Tensor(),
                                     expected_m};
  const Tensor result = views.output("out", out);
  run_dispatched(options, [&] { fp8_block::gemm(operands, result, options); });
}

void fp8_gemm(py::handle lhs, py::handle lhs_scales, py::handle rhs, py::handle rhs_scales,
              py::handle out, ConfigText config, uintptr_t stream) {
  block_gemm(fp8_block::Layout::kDense, lhs, lhs_scales, rhs, rhs_scales, out, {}, 0,
             call_options(config, stream));
}

void contiguous_gemm(py::handle lhs, py::handle lhs_scales, py::handle rhs, py::handle rhs_scales,
                     py::handle out, py::handle m_indices, ConfigText config, uintptr_t stream) {
  block_gemm(fp8_block::Layout::kContiguous, lhs, lhs_scales, rhs, rhs_scales, out, m_indices, 0,
             call_options(config, stream));
}

void masked_gemm(py::handle lhs, py::handle lhs_scales, py::handle rhs, py::handle rhs_scales,
                 py::handle out, py::handle masked_m, int64_t expected_m, ConfigText config,
                 uintptr_t stream) {
  block_gemm(fp8_block::Layout::kMasked, lhs, lhs_scales, rhs, rhs_scales, out, masked_m,
             expected_m, call_options(config, stream));
}

// The arguments are converted before the call, and so while the GIL is still held.
template <class Op, class... Arguments>
void without_gil(Op op, const Arguments&... arguments) {
  const py::gil_scoped_release release;
  op(arguments...);
}

void quantize_activations(py::handle x, py::handle out, py::handle scales, int groupsize,
                          uintptr_t stream) {
  Views views;
  without_gil(quantize_fp8::quantize, views.input("x", x), groupsize, views.output("out", out),
              views.output("scales", scales), reinterpret_cast<Stream>(stream));
}

void quantize_int4(py::handle w, py::handle weight, py::handle scale, int groupsize) {
  Views views;
  without_gil(fp8int4::quantize, views.input("w", w), groupsize, views.output("weight", weight),
              views.output("scale", scale));
}

void pack_int4(py::handle q, py::handle weight) {
  Views views;
  without_gil(fp8int4::pack, views.input("q", q), views.output("weight", weight));
}

void unpack_int4(py::handle weight, py::handle q) {
  Views views;
  without_gil(fp8int4::unpack, views.input("weight", weight), views.output("q", q));
}

}  // namespace

void bind_fp8_ops(py::module_& module) {
  using namespace py::literals;
  const py::arg_v config = "config"_a = py::none(), stream = "stream"_a = 0;
  const py::arg_v groupsize = "groupsize"_a = -1;
  module.def("fp8int4_gemm", &fp8int4_gemm, "x"_a, "weight"_a, "scale"_a, "out"_a, py::kw_only(),
             "zero_points"_a = py::none(), "bias"_a = py::none(), "x_scale"_a = py::none(),
             groupsize, "out_scale"_a = 1.0, "fast_accum"_a = false, config,
             "workspace"_a = py::none(), stream);
  module.def("fp8_gemm", &fp8_gemm, "lhs"_a, "lhs_scales"_a, "rhs"_a, "rhs_scales"_a, "out"_a,
             py::kw_only(), config, stream);
  module.def("fp8_grouped_gemm_contiguous", &contiguous_gemm, "lhs"_a, "lhs_scales"_a, "rhs"_a,
             "rhs_scales"_a, "out"_a, "m_indices"_a, py::kw_only(), config, stream);
  module.def("fp8_grouped_gemm_masked", &masked_gemm, "lhs"_a, "lhs_scales"_a, "rhs"_a,
             "rhs_scales"_a, "out"_a, "masked_m"_a, "expected_m"_a, py::kw_only(), config, stream);
  module.def("quantize_fp8", &quantize_activations, "x"_a, "out"_a, "scales"_a, py::kw_only(),
             groupsize, stream);
  module.def("quantize_int4", &quantize_int4, "w"_a, "weight"_a, "scale"_a, py::kw_only(),
             groupsize);
  module.def("pack_int4", &pack_int4, "q"_a, "weight"_a);
  module.def("unpack_int4", &unpack_int4, "weight"_a, "q"_a);
}

}  // namespace paddle_tune
