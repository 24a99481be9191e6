// The loaded op-config entries. Every function here may be called from any thread.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/search_space.h"

namespace paddle_tune::table {

struct Entry {
  std::string key, device, config;
};

// Of entries with one key and device, the last wins.
void replace(std::vector<Entry> entries);
void add(std::vector<Entry> entries);
size_t size();

enum class Finding { kUsable, kNoEntry, kOtherDevice, kUnusable };

struct Lookup {
  Finding finding = Finding::kNoEntry;
  Ranges ranges;       // If usable.
  std::string reason;  // If not.
};

Lookup look_up(const SearchSpace& space);

}  // namespace paddle_tune::table
