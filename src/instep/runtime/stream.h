#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <set>
#include <thread>

namespace instep::runtime {

// Runs tasks in order, on a thread of its own. All that may block for long (compiling, running,
// meeting peers) happens there, so the user's thread only ever waits here, where Ctrl-C reaches it.
class Stream {
 public:
  // What is left of a task once an accelerator has its program, or null. These run in order on a
  // second thread, so that later tasks can start meanwhile.
  using Rest = std::function<void()>;
  using Task = std::function<Rest()>;

  enum class Stage : uint8_t { kStarted, kDone };

  Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  // Finishes the tasks first.
  ~Stream();

  // Returns the task's ticket. Tickets count from 1. A task must not throw. Deferrable tasks gather
  // for a moment while the process is busy and nobody waits for them.
  uint64_t submit(Task task, bool is_deferrable = false);
  uint64_t last_ticket() const { return submitted_; }
  bool is_done(uint64_t ticket) const { return finished_ >= ticket; }
  // Returns when that task and those before it have come so far. Meanwhile it calls `watch` now and
  // then, which may end the wait by throwing.
  void wait(uint64_t ticket, const std::function<void()>& watch, Stage stage = Stage::kDone);
  // For a task: waits until those before it are done.
  void drain();

 private:
  // Makes that task and those before it start as soon as they can.
  void demand(uint64_t ticket);
  void let_tasks_gather(std::unique_lock<std::mutex>& lock);
  void work();
  void finish_rests();

  std::mutex mutex_;
  std::condition_variable has_task_;
  std::condition_variable has_finished_;
  std::condition_variable has_rest_;
  std::deque<Task> tasks_;
  std::deque<Rest> rests_;
  std::atomic<uint64_t> submitted_ = 0;
  std::atomic<uint64_t> started_ = 0;
  std::atomic<uint64_t> finished_ = 0;
  uint64_t demanded_ = 0;
  std::multiset<uint64_t> awaited_;
  bool closing_ = false;
  bool has_worker_ended_ = false;
  // It starts with the first rest.
  std::thread finisher_;
  std::thread worker_;
};

}  // namespace instep::runtime
