// Activations to e4m3, with one scale a token (groupsize -1 or 0) or one for each 128 values of K.
#include "core/checks.h"
#include "core/schema.h"
#include "ops/quantize_fp8/problem.h"

namespace paddle_tune::quantize_fp8 {
namespace {

struct Operands {
  Tensor x;       // [...,K]: float16, bfloat16 or float32
  Tensor out;     // e4m3, shaped like x
  Tensor scales;  // float32 [...] or [...,ceil(K/128)]
  int groupsize = -1;
};

Shape out_shape(const Operands& operands) { return operands.x.shape; }

Shape scales_shape(const Operands& operands) {
  const Shape& x = operands.x.shape;
  const int groupsize = operands.groupsize;
  if (groupsize != -1 && groupsize != 0 && groupsize != 128) {
    fail("groupsize is ", groupsize, ", but must be 128, or -1 for one scale a token");
  }
  if (x.rank() == 0) fail("x has shape [], but must be [..., K]");
  check_k(x.back(), "x");
  const Shape tokens = x.without_last();
  check_rows(tokens.elements(), "x");
  return groupsize > 0 ? tokens.with_last(blocks_in(x.back(), groupsize)) : tokens;
}

void run(const Operands& operands, [[maybe_unused]] const CallOptions& options) {
  const auto& [x, out, scales, groupsize] = operands;
  check_floating("x", x);
  check_dtype("out", out, {DType::kFloat8E4M3});
  check_dtype("scales", scales, {DType::kFloat32});
  check_shape("scales", scales.shape, scales_shape(operands),
              groupsize > 0 ? "[..., ceil(K/128)]" : "one value for each row of x");
  check_shape("out", out.shape, x.shape, "that of x");
  const Placement placement("x", x);
  placement.check_vectors("out", out);
  placement.check_dense("scales", scales);
  if (x.shape.elements() == 0) return;

  Args args;
  args.k = x.shape.back();
  args.m = x.shape.elements() / args.k;
  args.groupsize = groupsize > 0 ? groupsize : 0;
  args.dtype = x.dtype;
  args.x = x.data;
  args.out = out.data;
  args.scales = static_cast<float*>(scales.data);
  if (x.device == kCpu) return run_on_cpu(args);

  const DeviceInfo& device = device_info(x.device);  // Throws in a CPU-only build.
  check_has_fp8(device);
#ifdef PADDLE_TUNE_CUDA
  const DeviceGuard guard(x.device);
  run_on_gpu(args, device, options.stream);
#endif
}

const Schema::Registration schema =
    Describe<Operands>("quantize_fp8", run)
        .input("x", &Operands::x)
        .output("out", &Operands::out, out_shape, DType::kFloat8E4M3)
        .output("scales", &Operands::scales, scales_shape, DType::kFloat32)
        .attribute("groupsize", &Operands::groupsize);

}  // namespace
}  // namespace paddle_tune::quantize_fp8
