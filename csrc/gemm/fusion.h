// The steps of an MLP or a MoE layer that its first GEMM can do by itself.
#pragma once

#include <cstdint>

namespace paddle_tune::gemm {

struct Fusion {
  // The output is the activation of the gates and ups, and has half of N. A mixed-input kernel
  // gives the same bits as the separate step.
  bool activates = false;
  bool gathers = false;  // x has a row for each token: see ExpertChoices::sources.
  bool sorts = false;    // It gathers by the ids themselves, and writes `rows` and `ends`.

  constexpr bool any() const { return activates || gathers; }
};

// Every CTA that sorts reads all the ids, once for each of its tiles.
constexpr int kMostSortedChoices = 1024, kMostSortedExperts = 1024;

// A choice is one of a token's top_k experts. Sorted by expert and then by place, the choices are
// the GEMM's rows.
struct ExpertChoices {
  const int32_t* ids;  // [tokens,top_k]
  int id_stride;       // 2 for int64.
  int top_k;
  int32_t* rows;     // [tokens,top_k]: each choice's row, or -1 if its id is no expert's
  int32_t* ends;     // [experts]: running totals of rows
  int32_t* sources;  // [tokens * top_k]: each row's token
};

}  // namespace paddle_tune::gemm
