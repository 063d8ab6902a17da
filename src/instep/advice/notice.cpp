#include "instep/advice/notice.h"

#include <chrono>
#include <condition_variable>
#include <iostream>
#include <mutex>
#include <unistd.h>

#include "instep/base/text.h"

namespace instep::advice {
namespace {

void tick(const std::stop_token& stop, size_t ops) {
  constexpr std::string_view kEraseLine = "\r\x1b[K";
  constexpr int kQuietSeconds = 2;
  const auto start = std::chrono::steady_clock::now();
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any stopped;
  int seconds = kQuietSeconds;
  for (; !stopped.wait_until(lock, stop, start + std::chrono::seconds(seconds),
                             [&] { return stop.stop_requested(); });
       ++seconds) {
    std::cerr << text(kEraseLine, "instep: compiling a step of ", ops, " ops, ", seconds, " s");
  }
  if (seconds > kQuietSeconds) std::cerr << kEraseLine;
}

}  // namespace

CompilingNotice::CompilingNotice(size_t ops) {
  if (isatty(STDERR_FILENO) != 0) ticker_ = std::jthread(tick, ops);
}

}  // namespace instep::advice
