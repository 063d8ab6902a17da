#include "instep/interpreter/threads.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <pthread.h>
#include <thread>

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <c10/core/InferenceMode.h>

#include "instep/base/cores.h"

// Both set the calling thread's limit alone, which at::set_num_threads does not. They are null in a
// build of PyTorch that lacks the library.
// NOLINTBEGIN(readability-identifier-naming)
extern "C" [[gnu::weak]] void omp_set_num_threads(int);
extern "C" [[gnu::weak]] int MKL_Set_Num_Threads_Local(int);
// NOLINTEND(readability-identifier-naming)

namespace instep::interpreter {
namespace {

// A thread that sleeps is slow to wake, so it first waits this long for what usually comes soon.
template <class Condition>
void linger_until(Condition condition) {
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  while (!condition() && std::chrono::steady_clock::now() < deadline) sched_yield();
}

// Whoever is free claims the next range. The caller claims too, so a busy pool cannot stall it.
struct SharedLoop {
  const Work* work = nullptr;
  int64_t count = 0;
  int64_t ranges = 0;
  std::atomic<int64_t> claimed = 0;
  std::atomic<int64_t> finished = 0;
  std::once_flag failed;
  std::exception_ptr failure;

  void help() {
    for (int64_t range = claimed++; range < ranges; range = claimed++) {
      try {
        keep_libtorch_on_this_thread();
        const c10::InferenceMode no_autograd;
        (*work)(count* range / ranges, count * (range + 1) / ranges);
      } catch (const std::exception&) {
        std::call_once(failed, [&] { failure = std::current_exception(); });
      }
      ++finished;
      finished.notify_one();
    }
  }

  void wait() const {
    linger_until([&] { return finished == ranges; });
    for (int64_t done = finished; done < ranges; done = finished) finished.wait(done);
  }
};

// Its threads last as long as the process.
class Pool {
 public:
  Pool() {
    for (int64_t i = 1; i < core_count(); ++i) std::thread([this] { work(); }).detach();
  }

  void add(std::function<void()> task) {
    {
      const std::scoped_lock lock(mutex_);
      tasks_.push_back(std::move(task));
      ++waiting_;
    }
    has_task_.notify_one();
  }

 private:
  [[noreturn]] void work() {
    pthread_setname_np(pthread_self(), "instep-helper");
    at::Context::setFlushDenormal(true);  // As XLA's threads do.
    while (true) {
      linger_until([&] { return waiting_ > 0; });
      std::unique_lock lock(mutex_);
      has_task_.wait(lock, [&] { return waiting_ > 0; });
      const std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      --waiting_;
      lock.unlock();
      task();
    }
  }

  std::mutex mutex_;
  std::condition_variable has_task_;
  std::deque<std::function<void()>> tasks_;
  std::atomic<int64_t> waiting_ = 0;
};

}  // namespace

void keep_libtorch_on_this_thread() {
  thread_local const bool done = [] {
    at::get_num_threads();  // PyTorch sets a thread's limits at its first call, so let it go first.
    if (omp_set_num_threads) omp_set_num_threads(1);
    if (MKL_Set_Num_Threads_Local) MKL_Set_Num_Threads_Local(1);
    return true;
  }();
  static_cast<void>(done);
}

std::atomic<int>& Threads::sharers() {
  static std::atomic<int> count = 1;
  return count;
}

const Threads& Threads::own() {
  static const auto* threads = new Threads([](std::function<void()> task) {
    static auto* pool = new Pool;
    pool->add(std::move(task));
  });
  return *threads;
}

void Threads::parallel_for(int64_t count, int64_t grain, const Work& work) const {
  static const int64_t cores = core_count();
  const int64_t ranges = std::min(cores / sharers().load(std::memory_order_relaxed),
                                  count / std::max<int64_t>(grain, 1));
  if (ranges <= 1) return work(0, count);
  const auto loop = std::make_shared<SharedLoop>();
  loop->work = &work;
  loop->count = count;
  loop->ranges = ranges;
  for (int64_t i = 1; i < ranges; ++i) submit_([loop] { loop->help(); });
  loop->help();
  loop->wait();
  if (loop->failure) std::rethrow_exception(loop->failure);
}

}  // namespace instep::interpreter
