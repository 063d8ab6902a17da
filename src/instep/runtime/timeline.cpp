#include "instep/runtime/timeline.h"

#include <utility>

namespace instep::runtime {

Timeline::Span::~Span() {
  const std::chrono::nanoseconds length = std::chrono::steady_clock::now() - start_;
  nanoseconds_ += length.count();
  if (!timeline_.is_kept_) return;
  Event event{.name = "instep::" + std::string(name_),
              .start = std::chrono::system_clock::now() - length,
              .length = length};
  const std::scoped_lock lock(timeline_.mutex_);
  timeline_.events_.push_back(std::move(event));
}

Timeline::Profiler& Timeline::profiler() {
  static Profiler chosen;
  return chosen;
}

void Timeline::hand_over() {
  const bool is_on = profiler().is_on && profiler().is_on();
  if (!is_kept_.exchange(is_on)) return;
  std::unique_lock lock(mutex_);
  const std::vector<Event> events = std::exchange(events_, {});
  lock.unlock();
  if (!is_on) return;
  for (const Event& event : events) profiler().report(event);
}

}  // namespace instep::runtime
