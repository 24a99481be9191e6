// Which expert's weights multiply which rows of x.
#pragma once

#include <cstdint>
#include <vector>

namespace paddle_tune::gemm {

constexpr int kContiguousRows = 128;  // The contiguous layout pads each expert's rows to this.

enum class RowLayout : int {
  kDense,       // One matrix of weights, and no routing values.
  kContiguous,  // A value is a row's expert, or -1 for padding.
  kMasked,      // Each expert has its own matrix of rows, and a value counts the real ones.
  kOffsets,     // Rows are sorted by expert, unpadded, and a value is where an expert's rows end.
};

// GPU kernels take the values on trust, but stay within their buffers whatever those hold.
struct Routing {
  RowLayout layout = RowLayout::kDense;
  int experts = 1;
  int rows = 0;  // Of x; masked: of one expert.
  const int32_t* values = nullptr;
  int stride = 1;  // 2 for int64 values, of which kernels read the low word.

  int64_t all_rows() const { return int64_t{rows} * (layout == RowLayout::kMasked ? experts : 1); }
};

struct ExpertRows {
  int expert;
  int64_t first, count;  // Among all the rows of x.
};

// For dense, masked and offsets routing in host memory: the experts that have rows. Throws a
// ValueError that calls the values `name` if they do not fit x.
std::vector<ExpertRows> checked_expert_rows(const Routing& routing, const char* name = "routing");

// The M of an offsets key is the rows for every 64 experts, or all the rows if there are fewer. So
// the ladder has rungs from one token's rows up to 512 an expert, however many experts there are.
int64_t offsets_key_m(int64_t rows, int experts);
int64_t offsets_key_rows(int64_t m, int experts);  // The most rows that give this M.

// What a cost model expects of a key's M, if each row picks its expert at random.
struct ExpectedRows {
  double experts;  // Those that have any rows,
  double each;     // and how many.

  static ExpectedRows of(RowLayout layout, int64_t m, int experts);
};

}  // namespace paddle_tune::gemm
