#pragma once

#include <cstddef>
#include <thread>

namespace instep::advice {

// While it lives, a compilation that takes over two seconds shows on the terminal, if there is one.
class CompilingNotice {
 public:
  explicit CompilingNotice(size_t ops);

 private:
  std::jthread ticker_;
};

}  // namespace instep::advice
