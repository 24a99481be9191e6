// The part of cuBLASLt's ABI that we call, the same in CUDA 12 and 13. The library is loaded at run
// time, so neither building nor the other ops need it.
#pragma once

#include <cuda_runtime_api.h>
#include <library_types.h>

#include <cstddef>
#include <cstdint>

namespace paddle_tune::matmul::lt {

enum class Status : int { kSuccess = 0, kNotSupported = 15 };
enum class Compute : int { kFloat32 = 68, kTf32 = 77 };
enum class OperationKey : int { kTransposeA = 3, kEpilogue = 7, kBiasPointer = 8 };
enum class PreferenceKey : int {
  kWorkspaceBytes = 1,
  kReductions = 3,
  kAlignmentA = 5,
  kAlignmentB = 6,
  kAlignmentC = 7,
  kAlignmentD = 8
};
enum class CapabilityKey : int {
  kAlignmentA = 16,
  kAlignmentB = 17,
  kAlignmentC = 18,
  kAlignmentD = 19
};
enum class AlgorithmKey : int {
  kId = 0,
  kTile = 1,
  kSplitK = 2,
  kReduction = 3,
  kSwizzle = 4,
  kCustomOption = 5,
  kStages = 6,
  kInnerShape = 7,
  kClusterShape = 8
};

constexpr int32_t kTranspose = 1;
constexpr uint32_t kBiasEpilogue = 4;
constexpr uint32_t kNoReduction = 0, kReductionInComputeType = 2;

struct Context;
struct Operation;
struct Layout;
struct Preference;

struct Algorithm {
  uint64_t opaque[8];
};

struct Proposal {
  Algorithm algorithm;
  size_t workspace_bytes;
  Status status;
  float waves;
  int reserved[4];
};

struct Library {
  size_t (*version)();
  const char* (*status_text)(Status);
  Status (*create_context)(Context**);

  Status (*create_operation)(Operation**, Compute, cudaDataType scale);
  Status (*set_operation)(Operation*, OperationKey, const void*, size_t);
  Status (*destroy_operation)(Operation*);
  Status (*create_layout)(Layout**, cudaDataType, uint64_t rows, uint64_t columns, int64_t stride);
  Status (*destroy_layout)(Layout*);
  Status (*create_preference)(Preference**);
  Status (*set_preference)(Preference*, PreferenceKey, const void*, size_t);
  Status (*destroy_preference)(Preference*);

  Status (*init_algorithm)(Context*, Compute, cudaDataType scale, cudaDataType a, cudaDataType b,
                           cudaDataType c, cudaDataType d, int id, Algorithm*);
  Status (*set_algorithm)(Algorithm*, AlgorithmKey, const void*, size_t);
  Status (*get_algorithm)(const Algorithm*, AlgorithmKey, void*, size_t, size_t* written);
  Status (*get_capability)(const Algorithm*, CapabilityKey, void*, size_t, size_t* written);
  Status (*check_algorithm)(Context*, Operation*, Layout* a, Layout* b, Layout* c, Layout* d,
                            const Algorithm*, Proposal*);
  Status (*propose)(Context*, Operation*, Layout* a, Layout* b, Layout* c, Layout* d, Preference*,
                    int most, Proposal*, int* count);
  Status (*matmul)(Context*, Operation*, const void* alpha, const void* a, Layout*, const void* b,
                   Layout*, const void* beta, const void* c, Layout*, void* d, Layout*,
                   const Algorithm*, void* workspace, size_t workspace_bytes, cudaStream_t);
};

// Throws a ValueError, with the remedy, if there is none.
const Library& library();
int version();  // 130100 for 13.1.0; 0 if there is none.

// The one handle of this GPU, which must be current.
Context* context(int device);

void check(Status status, const char* doing);

// cuBLASLt allocates and loads code on first use, which a graph capture allows only in this mode.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

}  // namespace paddle_tune::matmul::lt
