#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

namespace instep::graph {

using Counter = std::atomic<int64_t>;

// What one device has done. Counts are taken as work is launched, and times as it finishes.
struct Metrics {
  // Programs that were not in memory; some are then found on disk.
  Counter compilations;
  Counter executions;
  Counter recorded_ops;
  // Ops seen with a new signature, for each of which text was made.
  Counter lowerings;
  Counter collectives;
  Counter donated_bytes;
  Counter compile_nanoseconds;
  Counter execute_nanoseconds;
};

// Adds its lifetime to a counter.
class Stopwatch {
 public:
  explicit Stopwatch(Counter& nanoseconds) : nanoseconds_(nanoseconds) {}
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;
  ~Stopwatch() { nanoseconds_ += std::chrono::nanoseconds(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;

  Counter& nanoseconds_;
  Clock::time_point start_ = Clock::now();
};

}  // namespace instep::graph
