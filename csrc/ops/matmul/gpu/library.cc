#include "ops/matmul/gpu/library.h"

#include <dlfcn.h>

#include <cstdlib>
#include <map>
#include <mutex>
#include <string>
#include <type_traits>

#include "core/error.h"
#include "ops/matmul/gpu/locations.h"

namespace paddle_tune::matmul::lt {
namespace {

constexpr const char* kPathVariable = "PADDLE_TUNE_CUBLASLT";
constexpr int kOpenFlags = RTLD_NOW | RTLD_LOCAL;

void* open_library() {
  for (const std::string& name : sonames()) {
    if (void* loaded = dlopen(name.c_str(), kOpenFlags | RTLD_NOLOAD)) return loaded;
  }
  if (const char* path = std::getenv(kPathVariable); path && *path) {
    if (void* named = dlopen(path, kOpenFlags)) return named;
    fail(kPathVariable, " is '", path, "', which did not load (", dlerror(), ")");
  }
  for (const std::string& location : locations()) {
    if (void* found = dlopen(location.c_str(), kOpenFlags)) return found;
  }
  fail("neither ", sonames()[0], " nor ", sonames()[1], " was found");
}

Library functions_of(void* file) {
  const auto find = [file](auto& function, const char* name) {
    function = reinterpret_cast<std::decay_t<decltype(function)>>(dlsym(file, name));
    if (!function) fail("the library that was found lacks ", name);
  };
  Library found;
  find(found.version, "cublasLtGetVersion");
  find(found.status_text, "cublasLtGetStatusString");
  find(found.create_context, "cublasLtCreate");
  find(found.create_operation, "cublasLtMatmulDescCreate");
  find(found.set_operation, "cublasLtMatmulDescSetAttribute");
  find(found.destroy_operation, "cublasLtMatmulDescDestroy");
  find(found.create_layout, "cublasLtMatrixLayoutCreate");
  find(found.destroy_layout, "cublasLtMatrixLayoutDestroy");
  find(found.create_preference, "cublasLtMatmulPreferenceCreate");
  find(found.set_preference, "cublasLtMatmulPreferenceSetAttribute");
  find(found.destroy_preference, "cublasLtMatmulPreferenceDestroy");
  find(found.init_algorithm, "cublasLtMatmulAlgoInit");
  find(found.set_algorithm, "cublasLtMatmulAlgoConfigSetAttribute");
  find(found.get_algorithm, "cublasLtMatmulAlgoConfigGetAttribute");
  find(found.get_capability, "cublasLtMatmulAlgoCapGetAttribute");
  find(found.check_algorithm, "cublasLtMatmulAlgoCheck");
  find(found.propose, "cublasLtMatmulAlgoGetHeuristic");
  find(found.matmul, "cublasLtMatmul");
  if (found.version() < 120000) fail("version ", found.version(), " is too old");
  return found;
}

Library load() {
  try {
    return functions_of(open_library());
  } catch (const ValueError& error) {
    fail("matmul and addmm need cuBLASLt 12 or 13 on a GPU, but ", error.what(),
         "; run `pip install nvidia-cublas` (nvidia-cublas-cu12 for CUDA 12), or set ",
         kPathVariable, " to the library's file");
  }
}

}  // namespace

const Library& library() {
  static const Library loaded = load();  // If this throws, the next call looks again.
  return loaded;
}

int version() {
  try {
    return static_cast<int>(library().version());
  } catch (const ValueError&) {
    return 0;
  }
}

Context* context(int device) {
  static std::mutex mutex;
  static std::map<int, Context*> contexts;  // Never destroyed: at exit CUDA may be gone already.
  const std::lock_guard lock(mutex);
  Context*& known = contexts[device];
  if (!known) {
    const RelaxedCapture relaxed;
    Context* created = nullptr;
    check(library().create_context(&created), "starting");
    known = created;
  }
  return known;
}

void check(Status status, const char* doing) {
  if (status == Status::kSuccess) return;
  fail<Error>("cuBLASLt ", version(), " failed while ", doing, ": ", library().status_text(status));
}

}  // namespace paddle_tune::matmul::lt
