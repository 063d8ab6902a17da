#pragma once

#include <atomic>
#include <functional>

#include "instep/base/parallel_for.h"

namespace instep::interpreter {

// Those among which a kernel may share its work.
class Threads {
 public:
  using Submit = std::function<void(std::function<void()>)>;

  explicit Threads(Submit submit) : submit_(std::move(submit)) {}
  // For work outside a compiled program. Inside one, a second pool would fight XLA's for the cores.
  static const Threads& own();
  // How many devices run each kernel at once. Each then splits it among its share of the cores.
  static std::atomic<int>& sharers();

  // Splits [0, count) into one range for each core, none shorter than `grain`.
  void parallel_for(int64_t count, int64_t grain, const Work& work) const;

 private:
  Submit submit_;
};

// Keeps libtorch's kernels on the calling thread, which must not be the user's.
void keep_libtorch_on_this_thread();

}  // namespace instep::interpreter
