#pragma once

#include <cstdint>
#include <map>

namespace instep::interpreter {

// Plans where arrays with different lifetimes lie in one block of memory.
class Arena {
 public:
  // XLA's, so that a kernel whose bits depend on it gives the same ones either way.
  static constexpr int64_t kAlignment = 64;

  // Returns an offset.
  int64_t take(int64_t bytes);
  void give_back(int64_t offset, int64_t bytes);
  int64_t size() const { return size_; }

 private:
  // The size of each gap, by its offset.
  std::map<int64_t, int64_t> gaps_;
  int64_t size_ = 0;
};

}  // namespace instep::interpreter
