#include "ops/matmul/gpu/locations.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <sstream>

namespace paddle_tune::matmul::lt {
namespace {

using Path = std::filesystem::path;
using Paths = std::vector<Path>;

// Relative folders are left out, so that no code is loaded from wherever the process stands.
void add(Paths& paths, const Path& path) {
  if (path.is_absolute() && std::find(paths.begin(), paths.end(), path) == paths.end()) {
    paths.push_back(path);
  }
}

Paths folders_in(const char* variable) {
  const char* const value = std::getenv(variable);
  std::istringstream list(value ? value : "");
  Paths folders;
  for (std::string folder; std::getline(list, folder, ':');) {
    add(folders, (Path(folder) / "").parent_path());
  }
  return folders;
}

Paths children(const Path& folder) {
  Paths found;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    found.push_back(entry->path());
  }
  std::sort(found.begin(), found.end());
  return found;
}

Path two_above(const Path& file) { return file.parent_path().parent_path(); }

// Folders with a bin and a lib, where Python or the toolkit may be installed.
Paths prefixes() {
  Paths found;
  std::error_code ignored;
  // Unlike /proc/self/exe, this stays inside a virtual environment.
  add(found, two_above(program_invocation_name));
  for (const char* variable : {"VIRTUAL_ENV", "CONDA_PREFIX"}) {
    for (const Path& folder : folders_in(variable)) add(found, folder);
  }
  add(found, two_above(std::filesystem::read_symlink("/proc/self/exe", ignored)));
  for (const Path& folder : folders_in("PATH")) add(found, folder.parent_path());
  for (const Path& home : folders_in("HOME")) add(found, home / ".local");
  add(found, "/usr/local");
  return found;
}

Paths pip_folders() {
  Paths sites;
  Dl_info own;
  if (dladdr(reinterpret_cast<void*>(&sonames), &own)) add(sites, two_above(own.dli_fname));
  for (const Path& folder : folders_in("PYTHONPATH")) add(sites, folder);
  for (const Path& prefix : prefixes()) {
    for (const Path& python : children(prefix / "lib")) {
      if (python.filename().string().rfind("python3", 0) != 0) continue;
      add(sites, python / "site-packages");
      add(sites, python / "dist-packages");
    }
  }
  Paths folders;
  for (const Path& site : sites) {
    for (const Path& package : children(site / "nvidia")) add(folders, package / "lib");
  }
  return folders;
}

Paths toolkit_folders() {
  Paths roots = folders_in("CUDA_HOME"), folders;
  for (const Path& root : folders_in("CUDA_PATH")) add(roots, root);
  add(roots, "/usr/local/cuda");
  for (const Path& prefix : prefixes()) add(roots, prefix);
  for (const Path& root : roots) {
    add(folders, root / "lib64");
    add(folders, root / "lib");
  }
  return folders;
}

}  // namespace

std::vector<std::string> sonames() {
  std::vector<std::string> names = {"libcublasLt.so.13", "libcublasLt.so.12"};
  if (CUDART_VERSION < 13000) std::swap(names[0], names[1]);
  return names;
}

std::vector<std::string> locations() {
  std::vector<std::string> found;
  const auto look_in = [&found](const Paths& folders) {
    for (const Path& folder : folders) {
      for (const std::string& name : sonames()) {
        std::error_code ignored;
        if (std::filesystem::exists(folder / name, ignored)) found.push_back(folder / name);
      }
    }
  };
  look_in(pip_folders());
  for (const std::string& name : sonames()) found.push_back(name);
  look_in(toolkit_folders());
  return found;
}

}  // namespace paddle_tune::matmul::lt
