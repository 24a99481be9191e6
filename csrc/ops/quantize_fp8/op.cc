#include "ops/quantize_fp8/op.h"

#include "core/checks.h"
#include "ops/quantize_fp8/problem.h"

namespace paddle_tune::quantize_fp8 {

Shape scales_shape(const Shape& x, int groupsize) {
  if (groupsize != -1 && groupsize != 0 && groupsize != 128) {
    fail("groupsize is ", groupsize, ", but must be 128, or -1 for one scale a token");
  }
  if (x.rank() == 0) fail("x has shape [], but must be [..., K]");
  check_k(x.back(), "x");
  const Shape tokens = x.without_last();
  check_rows(tokens.elements(), "x");
  return groupsize > 0 ? tokens.with_last(blocks_in(x.back(), groupsize)) : tokens;
}

void quantize(const Tensor& x, int groupsize, const Tensor& out, const Tensor& scales,
              [[maybe_unused]] Stream stream) {
  check_floating("x", x);
  check_dtype("out", out, {DType::kFloat8E4M3});
  check_dtype("scales", scales, {DType::kFloat32});
  check_shape("scales", scales.shape, scales_shape(x.shape, groupsize),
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
  run_on_gpu(args, device, stream);
#endif
}

}  // namespace paddle_tune::quantize_fp8
