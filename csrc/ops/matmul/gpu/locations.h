// Where a copy of cuBLASLt may lie.
#pragma once

#include <string>
#include <vector>

namespace paddle_tune::matmul::lt {

// The library's file names, with that of our own CUDA version first.
std::vector<std::string> sonames();

// What to give dlopen, best first. pip's copies lead because frameworks load those, and a tuner
// must time the version that the server will run.
std::vector<std::string> locations();

}  // namespace paddle_tune::matmul::lt
