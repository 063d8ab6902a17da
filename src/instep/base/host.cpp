#include "instep/base/host.h"

#include <atomic>
#include <mutex>
#include <pthread.h>
#include <unordered_set>

namespace instep {
namespace {

Host*& current_host() {
  static Host* current = new Host;
  return current;
}

std::atomic<bool> in_forked_child{false};

}  // namespace

Line intern_line(const std::string& place) {
  static std::mutex mutex;
  static auto* places = new std::unordered_set<std::string>;
  const std::scoped_lock lock(mutex);
  return &*places->insert(place).first;
}

Line unknown_line() {
  static const Line line = intern_line("an unknown line");
  return line;
}

Host& host() { return *current_host(); }

void set_host(Host& replacement) { current_host() = &replacement; }

bool forked() { return in_forked_child.load(std::memory_order_relaxed); }

void watch_for_forks() {
  static std::once_flag once;
  std::call_once(once, [] { pthread_atfork(nullptr, nullptr, [] { in_forked_child = true; }); });
}

}  // namespace instep
