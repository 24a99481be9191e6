#include "core/config.h"

#include <algorithm>
#include <charconv>

#include "core/error.h"

namespace paddle_tune {
namespace {

constexpr std::string_view kBlanks = " \t\r\n";
constexpr size_t kLongestText = 1024;

bool is_name(std::string_view text) {
  return !text.empty() && std::all_of(text.begin(), text.end(), [](char c) {
    return (c >= 'a' && c <= 'z') || (c >= '0' && c <= '9') || c == '_';
  });
}

}  // namespace

std::string format_config(const Config& config) {
  std::string text = "kernel=" + config.kernel;
  for (const auto& [name, value] : config.fields) text += ' ' + name + '=' + std::to_string(value);
  return text;
}

Config parse_config(std::string_view text) {
  if (text.size() > kLongestText) {
    fail("a config of ", text.size(), " characters is too long; the limit is ", kLongestText);
  }
  const auto refuse = [text](const auto&... cause) {
    fail("config '", text, "' ", cause..., "; the form is 'kernel=NAME field=INTEGER ...'");
  };
  Config config;
  std::vector<std::string_view> seen;
  for (size_t start = text.find_first_not_of(kBlanks); start != text.npos;) {
    const size_t end = std::min(text.find_first_of(kBlanks, start), text.size());
    const std::string_view word = text.substr(start, end - start);
    start = text.find_first_not_of(kBlanks, end);

    const size_t equals = word.find('=');
    const std::string_view name = word.substr(0, equals);
    if (equals == word.npos || !is_name(name)) refuse("has '", word, "', which is not a field");
    if (std::find(seen.begin(), seen.end(), name) != seen.end()) refuse("repeats ", name);
    seen.push_back(name);

    const std::string_view value = word.substr(equals + 1);
    if (name == "kernel") {
      if (!is_name(value)) refuse("has '", word, "', which names no kernel");
      config.kernel = value;
      continue;
    }
    int number = 0;
    const char* const last = value.data() + value.size();
    const auto [stop, status] = std::from_chars(value.data(), last, number);
    if (status != std::errc() || stop != last) refuse("has '", word, "', which is not an integer");
    config.fields.emplace_back(name, number);
  }
  if (config.kernel.empty()) refuse("names no kernel");
  return config;
}

}  // namespace paddle_tune
