#pragma once

#include <array>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <list>
#include <mutex>
#include <unordered_map>

namespace instep::pjrt {

// Large blocks that stay mapped once freed, so that a step which repeats takes no page faults.
// Spare blocks never raise the total much above the most that was ever in use at once.
class PagePool {
 public:
  static constexpr size_t kSmallestBlock = size_t{64} << 10U;
  static constexpr size_t kPageSize = 4096;

  struct Usage {
    size_t in_use = 0;
    size_t peak = 0;
    size_t spare = 0;
  };

  // Null when the system has no memory to give.
  void* allocate(size_t bytes);
  // False for a block that is not ours.
  bool release(void* address);

  // How many blocks of this size have been freed so far.
  uint64_t releases(size_t bytes);
  // Waits briefly for that count to pass `seen`.
  void await_release(size_t bytes, uint64_t seen);

  Usage usage();
  void reset_peak();
  void drop_spare_blocks();

 private:
  struct Block {
    void* address;
    size_t bytes;
  };

  uint64_t& release_count(size_t bytes);
  void* map(size_t bytes);
  void shrink_spare_to(size_t bytes);

  std::mutex mutex_;
  std::unordered_map<void*, size_t> in_use_;
  std::list<Block> spare_;  // The latest to be freed comes first.
  Usage usage_;
  // By a hash of the size. A collision only ends a wait early.
  std::array<uint64_t, 251> releases_{};
  std::condition_variable released_;
};

}  // namespace instep::pjrt
