#pragma once

#include <functional>
#include <string>

namespace instep {

// A place in the user's program, such as "train.py:12". Interned: it lives as long as the process.
using Line = const std::string*;

Line intern_line(const std::string& place);
Line unknown_line();

// A call into a library that the user's program is making.
struct Activity {
  // Such as "Trainer.evaluate". It may be empty.
  std::string name;
  // How to keep its shapes to a few, in that library's terms. It may be empty.
  std::string cure;
};

// What the core needs from the language that drives it. The defaults suit a C++ program.
class Host {
 public:
  virtual ~Host() = default;

  // May take the interpreter's lock, so never call it while holding one of ours.
  virtual Line user_line() { return unknown_line(); }
  // Likewise.
  virtual Activity activity() { return {}; }

  // Calls `done` until it returns true. Each call blocks briefly; between two, the host may throw
  // to interrupt the wait.
  virtual void wait(const std::function<bool()>& done) {
    while (!done()) {
    }
  }
};

Host& host();
void set_host(Host& replacement);

// True in a forked child of a process that had called `watch_for_forks`. The child has none of the
// runtime's threads, so it must leave the runtime alone.
bool forked();
void watch_for_forks();

}  // namespace instep
