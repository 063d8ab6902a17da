#include "instep/runtime/stream.h"

#include <chrono>
#include <ctime>
#include <pthread.h>
#include <utility>

#include "instep/base/host.h"

namespace instep::runtime {

Stream::Stream() : worker_([this] { work(); }) {}

Stream::~Stream() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  has_task_.notify_one();
  worker_.join();
  {
    const std::scoped_lock lock(mutex_);
    has_worker_ended_ = true;
  }
  has_rest_.notify_one();
  if (finisher_.joinable()) finisher_.join();
}

uint64_t Stream::submit(Task task, bool is_deferrable) {
  std::unique_lock lock(mutex_);
  const bool was_empty = tasks_.empty();
  tasks_.push_back(std::move(task));
  const uint64_t ticket = ++submitted_;
  if (!is_deferrable) demanded_ = ticket;
  lock.unlock();
  if (was_empty || !is_deferrable) has_task_.notify_one();
  return ticket;
}

void Stream::demand(uint64_t ticket) {
  std::unique_lock lock(mutex_);
  if (demanded_ >= ticket) return;
  demanded_ = ticket;
  lock.unlock();
  has_task_.notify_one();
}

void Stream::wait(uint64_t ticket, const std::function<void()>& watch, Stage stage) {
  const auto has_come = [&] { return (stage == Stage::kDone ? finished_ : started_) >= ticket; };
  if (has_come()) return;
  demand(ticket);
  host().wait([&] {
    watch();
    std::unique_lock lock(mutex_);
    const auto entry = awaited_.insert(ticket);
    has_finished_.wait_for(lock, std::chrono::milliseconds(50), has_come);
    awaited_.erase(entry);
    return has_come();
  });
}

void Stream::drain() {
  std::unique_lock lock(mutex_);
  has_finished_.wait(lock, [&] { return finished_ == started_; });
}

// A process that is idle may be waiting, by some other means, for a peer that needs these tasks.
void Stream::let_tasks_gather(std::unique_lock<std::mutex>& lock) {
  constexpr std::chrono::milliseconds kGlance(3);
  constexpr int kMostGlances = 10;
  constexpr std::clock_t kLeastWorkInAGlance = CLOCKS_PER_SEC / 2000;
  const auto is_demanded = [&] { return closing_ || demanded_ > started_; };
  for (int glance = 0; glance < kMostGlances && !is_demanded(); ++glance) {
    const std::clock_t before = std::clock();
    if (has_task_.wait_for(lock, kGlance, is_demanded)) return;
    if (std::clock() - before < kLeastWorkInAGlance) break;
  }
  if (!is_demanded()) demanded_ = submitted_;
}

void Stream::work() {
  pthread_setname_np(pthread_self(), "instep-stream");
  while (true) {
    std::unique_lock lock(mutex_);
    has_task_.wait(lock, [&] { return closing_ || !tasks_.empty(); });
    if (tasks_.empty()) return;
    let_tasks_gather(lock);
    Task task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    Rest rest = task();
    task = nullptr;  // Frees the step's dead inputs before anyone hears that it is done.
    lock.lock();
    if (rest || finished_ < started_) {
      rests_.push_back(std::move(rest));
      if (!finisher_.joinable()) finisher_ = std::thread([this] { finish_rests(); });
      has_rest_.notify_one();
    } else {
      ++finished_;
    }
    const bool is_awaited = awaited_.contains(++started_);
    lock.unlock();
    if (is_awaited) has_finished_.notify_all();
  }
}

void Stream::finish_rests() {
  pthread_setname_np(pthread_self(), "instep-finisher");
  std::unique_lock lock(mutex_);
  while (true) {
    has_rest_.wait(lock, [&] { return has_worker_ended_ || !rests_.empty(); });
    if (rests_.empty()) return;
    Rest rest = std::move(rests_.front());
    rests_.pop_front();
    lock.unlock();
    if (rest) std::exchange(rest, nullptr)();
    lock.lock();
    ++finished_;
    has_finished_.notify_all();
  }
}

}  // namespace instep::runtime
