#include "cuda/launch.h"

#include <cudaTypedefs.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <map>
#include <tuple>
#include <vector>

#include "core/build_info.h"
#include "core/cuda_error.h"
#include "core/error.h"

namespace paddle_tune::cuda {
namespace {

// Through the runtime, so that the library loads on a machine with no driver.
template <class Function>
Function driver_function(const char* name) {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr),
             "looking up a function of the driver");
  if (!function) fail<Error>("this driver lacks ", name, "; install a newer one");
  return reinterpret_cast<Function>(function);
}

// A graph can hold a dependent launch only from CUDA 12.3 on, which gave its edges a type. Any call
// may be captured, so an older driver gets plain launches, in which a kernel's wait returns at
// once.
bool driver_takes_dependent_launch() {
  static const bool takes = [] {
    int version = 0;
    check_cuda(cudaDriverGetVersion(&version), "reading the driver's version");
    return version >= 12030;
  }();
  return takes;
}

CUtensorMapDataType type_of_size(int bytes) {
  switch (bytes) {
    case 1:
      return CU_TENSOR_MAP_DATA_TYPE_UINT8;
    case 2:
      return CU_TENSOR_MAP_DATA_TYPE_UINT16;
    case 4:
      return CU_TENSOR_MAP_DATA_TYPE_UINT32;
    default:
      return CU_TENSOR_MAP_DATA_TYPE_UINT64;
  }
}

// The driver's own handle, with which a launch skips the runtime's look-ups and locks.
CUfunction prepared(const void* kernel, bool takes_shared_memory, const DeviceInfo& device) {
  thread_local std::map<std::tuple<const void*, bool, int>, CUfunction> functions;
  CUfunction& function = functions[{kernel, takes_shared_memory, device.index}];
  if (function) return function;
  check_is_built_for(device);
  if (takes_shared_memory) {
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                    device.shared_bytes_per_block),
               "raising a kernel's shared memory limit");
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                    cudaSharedmemCarveoutMaxShared),
               "setting a kernel's shared memory carve-out");
  }
  check_cuda(cudaGetFuncBySymbol(&function, kernel), "loading a kernel");
  return function;
}

CUtensorMap encode_tensor_map(const Matrices& matrices, int box_columns, int box_rows,
                              bool swizzle) {
  static const auto encode =
      driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  const cuuint64_t row_bytes = matrices.columns * matrices.element_bytes;
  const cuuint64_t matrix_bytes = matrices.slides ? row_bytes : row_bytes * matrices.rows;
  const int parts = std::max(matrices.parts, 1);
  std::vector<cuuint64_t> sizes{static_cast<cuuint64_t>(matrices.columns / parts),
                                static_cast<cuuint64_t>(matrices.rows),
                                static_cast<cuuint64_t>(matrices.count)};
  std::vector<cuuint64_t> strides{row_bytes, matrix_bytes};
  std::vector<cuuint32_t> box{static_cast<cuuint32_t>(box_columns / parts),
                              static_cast<cuuint32_t>(box_rows),
                              static_cast<cuuint32_t>(matrices.box_matrices)};
  if (matrices.parts) {
    sizes.insert(sizes.begin() + 1, parts);
    strides.insert(strides.begin(), row_bytes / parts);
    box.insert(box.begin() + 1, parts);
  }
  const cuuint32_t steps[] = {1, 1, 1, 1};
  const auto swizzled = box_columns * matrices.element_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                                   : CU_TENSOR_MAP_SWIZZLE_128B;
  CUtensorMap map;
  // Promotion to 256 bytes would stream weights 3% slower.
  const auto try_encode = [&] {
    return encode(&map, type_of_size(matrices.element_bytes), sizes.size(),
                  const_cast<void*>(matrices.data), sizes.data(), strides.data(), box.data(), steps,
                  CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle ? swizzled : CU_TENSOR_MAP_SWIZZLE_NONE,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = try_encode();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {
    // A thread that has not used the runtime yet has no context; cudaSetDevice binds it.
    int device = 0;
    check_cuda(cudaGetDevice(&device), "reading the current device");
    check_cuda(cudaSetDevice(device), "binding the current device");
    status = try_encode();
  }
  if (status != CUDA_SUCCESS) {
    fail<Error>("the driver refused (error ", static_cast<int>(status), ") a tensor map of ",
                matrices.count, " x ", matrices.rows, " x ", matrices.columns, " elements");
  }
  return map;
}

}  // namespace

CUtensorMap make_tensor_map(const Matrices& matrices, int box_columns, int box_rows, bool swizzle) {
  // Encoding takes longer than all else before a launch. A map is a pure function of its key, so a
  // cached one never goes stale.
  using Key = std::array<int64_t, 5>;
  struct Slot {
    CUtensorMap map;
    Key key;
  };
  constexpr int kSlotBits = 11;
  thread_local std::vector<Slot> slots(1 << kSlotBits);
  const Key key = {
      reinterpret_cast<int64_t>(matrices.data), matrices.columns, matrices.rows, matrices.count,
      int64_t{matrices.parts} << 40 | int64_t{matrices.box_matrices} << 32 | box_columns << 20 |
          box_rows << 8 | matrices.element_bytes << 2 | matrices.slides << 1 | swizzle};
  uint64_t hash = 0;
  for (const int64_t part : key) hash = (hash ^ hash >> 32 ^ part) * 0x9e3779b97f4a7c15;
  Slot& slot = slots[hash >> (64 - kSlotBits)];
  if (slot.key != key) slot = {encode_tensor_map(matrices, box_columns, box_rows, swizzle), key};
  return slot.map;
}

CUtensorMap make_clipping_map(const Matrices& matrix, int window, int box_columns, int box_rows) {
  // The rows before the first lie outside the tensor, but no box starts in them.
  const uintptr_t before =
      reinterpret_cast<uintptr_t>(matrix.data) - window * matrix.columns * matrix.element_bytes;
  return make_tensor_map({reinterpret_cast<void*>(before), matrix.element_bytes, matrix.columns,
                          window, matrix.rows + 1, true},
                         box_columns, box_rows, true);
}

void launch_kernel(const void* kernel, const void* params, const Grid& grid,
                   const DeviceInfo& device, Stream stream) {
  static const auto launch = driver_function<PFN_cuLaunchKernelEx_v11060>("cuLaunchKernelEx");
  CUlaunchAttribute attributes[2] = {};
  CUlaunchConfig config = {};
  config.gridDimX = static_cast<unsigned>(grid.ctas);
  config.blockDimX = grid.threads;
  config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1;
  config.sharedMemBytes = grid.shared_bytes;
  config.hStream = static_cast<CUstream>(stream);
  config.attrs = attributes;
  if (device.compute_capability >= 90 && driver_takes_dependent_launch()) {
    CUlaunchAttribute& dependent = attributes[config.numAttrs++];
    dependent.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    dependent.value.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster_size > 1) {
    CUlaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    cluster.value.clusterDim = {static_cast<unsigned>(grid.cluster_size), 1, 1};
  }
  void* arguments[] = {const_cast<void*>(params)};
  const CUfunction function = prepared(kernel, grid.shared_bytes > 0, device);
  // The driver numbers its errors as the runtime does.
  check_cuda(static_cast<cudaError_t>(launch(&config, function, arguments, nullptr)),
             "launching a kernel");
}

}  // namespace paddle_tune::cuda
