#include "core/usage.h"

#include <atomic>
#include <mutex>
#include <unordered_set>
#include <utility>

namespace paddle_tune::usage {
namespace {

std::atomic<uint64_t> hit_count{0}, miss_count{0};
std::atomic<bool> news_waiting{false};
std::atomic<void (*)()> news_listener{nullptr};

std::mutex mutex;  // Guards the rest.
std::vector<Miss> all_misses;
std::unordered_set<std::string> missed_names, warned_topics;
News news;

void announce() {
  if (news_waiting.exchange(true)) return;
  if (const auto listener = news_listener.load()) listener();
}

}  // namespace

void count(bool hit) { (hit ? hit_count : miss_count).fetch_add(1, std::memory_order_relaxed); }

Counts counts() { return {hit_count.load(), miss_count.load()}; }

void record_miss(const Miss& miss) {
  {
    const std::lock_guard lock(mutex);
    if (missed_names.insert(miss.cell.key() + ' ' + miss.device).second) all_misses.push_back(miss);
    news.misses.push_back(miss);
  }
  announce();
}

std::vector<Miss> misses() {
  const std::lock_guard lock(mutex);
  return all_misses;
}

void warn_once(const std::string& topic, const std::string& message) {
  {
    const std::lock_guard lock(mutex);
    if (!warned_topics.insert(topic).second) return;
    news.warnings.push_back(message);
  }
  announce();
}

void allow_warnings_again() {
  const std::lock_guard lock(mutex);
  warned_topics.clear();
}

void reset() {
  const std::lock_guard lock(mutex);
  hit_count = miss_count = 0;
  all_misses.clear();
  missed_names.clear();
}

bool has_news() { return news_waiting.load(std::memory_order_relaxed); }

News take_news() {
  const std::lock_guard lock(mutex);
  news_waiting = false;
  return std::exchange(news, {});
}

void set_listener(void (*listener)()) {
  news_listener = listener;
  if (listener && news_waiting) listener();
}

}  // namespace paddle_tune::usage
