// What the tuner needs of the block-scaled GEMMs, beside their schemas and keys.
#pragma once

#include <cstdint>
#include <string>

namespace paddle_tune::fp8_block {

// The M of the key that a call looks up, from its rows (masked: of one expert).
int64_t looked_up_m(const std::string& layout, int64_t rows, int experts, int64_t expected_m);

}  // namespace paddle_tune::fp8_block
