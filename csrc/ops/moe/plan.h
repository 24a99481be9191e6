// How a MoE layer cuts its tokens into chunks, and lays out the memory for one.
#pragma once

#include <cstddef>
#include <cstdint>

namespace paddle_tune::moe {

constexpr int kMostChunkChoices = 65536;

// Chunks are as even as can be, so that all of them use the same two cells. The last may be
// shorter.
int64_t chunk_tokens(int64_t tokens, int64_t top_k);

// Where each of a chunk's tensors starts, in bytes.
struct Plan {
  // Of a chunk with this many choices.
  Plan(int64_t choices, int64_t hidden, int64_t intermediate, int64_t experts);

  size_t rows, ends;
  size_t activations, activation_scales;
  size_t scattered, scattered_scales, gate_up_out;
  size_t down_out;  // Over those three, which nothing reads once SwiGLU is done.
  size_t bytes = 0;
};

// The most that a call asks for, whatever its device and configs.
size_t workspace_bytes(int64_t tokens, int64_t top_k, int64_t hidden, int64_t intermediate,
                       int64_t experts, int groupsize, bool zero_points);

}  // namespace paddle_tune::moe
