#pragma once

#include <atomic>
#include <chrono>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "instep/runtime/metrics.h"

namespace instep::runtime {

// Where one device's time goes. The stream's events are kept until the user's thread hands them to
// its profiler, which may stop at any moment and so cannot be written to from another thread.
class Timeline {
 public:
  struct Event {
    std::string name;
    std::chrono::system_clock::time_point start;
    std::chrono::nanoseconds length;
  };

  // Both concern the calling thread.
  struct Profiler {
    bool (*is_on)() = nullptr;
    void (*report)(const Event&) = nullptr;
  };

  // Adds its lifetime to a counter, and is an event while a profiler is on.
  class Span {
   public:
    Span(Timeline& timeline, Counter& nanoseconds, std::string_view name)
        : timeline_(timeline), nanoseconds_(nanoseconds), name_(name) {}
    Span(const Span&) = delete;
    Span& operator=(const Span&) = delete;
    ~Span();

   private:
    Timeline& timeline_;
    Counter& nanoseconds_;
    std::string_view name_;
    std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  };

  static Profiler& profiler();

  // Gives the events so far to the calling thread's profiler, and keeps later ones if it has one.
  void hand_over();

 private:
  std::atomic<bool> is_kept_ = false;
  std::mutex mutex_;
  std::vector<Event> events_;
};

}  // namespace instep::runtime
