#include "core/entry.h"

#include <charconv>

#include "core/error.h"

namespace paddle_tune {

Ranges parse_entry(std::string_view text) {
  constexpr std::string_view kLimit = "m<=";
  Ranges ranges;
  while (text.substr(0, kLimit.size()) == kLimit) {
    const size_t end = text.find("; ");
    int last_m = 0;
    const char* const digits = text.data() + kLimit.size();
    const size_t start =
        std::from_chars(digits, text.data() + text.size(), last_m).ptr - text.data();
    if (end == text.npos || last_m <= (ranges.empty() ? 0 : ranges.back().last_m)) {
      fail("configs for ranges of M must read 'm<=M CONFIG; ...; CONFIG', with M rising");
    }
    ranges.push_back({last_m, parse_config(text.substr(start, end - start))});
    text.remove_prefix(end + 2);
  }
  ranges.push_back({INT64_MAX, parse_config(text)});
  return ranges;
}

}  // namespace paddle_tune
