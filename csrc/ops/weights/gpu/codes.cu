// A thread takes one pair of channels in one atom, so a warp reads and writes whole sectors.
#include "cuda/launch.h"
#include "cuda/ptx.cuh"
#include "ops/weights/codes.h"

namespace paddle_tune::weights {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) pack_codes(const __grid_constant__ CodeArgs args) {
  const int64_t pair = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  cuda::wait_for_previous_kernel();
  if (pair < args.pairs) pack_pair_of_atom(args, pair);
}

}  // namespace

void run_on_gpu(const CodeArgs& args, const DeviceInfo& device, Stream stream) {
  cuda::launch_kernel(reinterpret_cast<void*>(pack_codes), &args,
                      {ceil_div(args.pairs, kThreads), kThreads}, device, stream);
}

}  // namespace paddle_tune::weights
