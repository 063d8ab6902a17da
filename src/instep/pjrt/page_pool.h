#pragma once

#include <array>
#include <atomic>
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

  // While one lives, any block may be part of a spare one of up to twice its size. It is for blocks
  // that will soon be freed, as activations are, whose pages the gradients then need.
  class Thrift {
   public:
    explicit Thrift(PagePool& pool) : pool_(pool) { ++pool_.thrifts_; }
    ~Thrift() { --pool_.thrifts_; }
    Thrift(const Thrift&) = delete;
    Thrift& operator=(const Thrift&) = delete;

   private:
    PagePool& pool_;
  };

  // Null when the system has no memory to give.
  void* allocate(size_t bytes);
  // For a size that changes from step to step. It may be part of a larger spare block.
  void* allocate_at_least(size_t bytes);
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

  struct Loan {
    size_t block_bytes;
    size_t used_bytes;
  };

  void* lend(size_t bytes, size_t most_excess);
  uint64_t& release_count(size_t bytes);
  void* map(size_t bytes);
  void shrink_spare_to(size_t bytes);

  std::atomic<int> thrifts_ = 0;
  std::mutex mutex_;
  std::unordered_map<void*, Loan> in_use_;
  // What the blocks in use hold beyond what was asked for.
  size_t excess_ = 0;
  std::list<Block> spare_;  // The latest to be freed comes first.
  Usage usage_;
  // By a hash of the size. A collision only ends a wait early.
  std::array<uint64_t, 251> releases_{};
  std::condition_variable released_;
};

}  // namespace instep::pjrt
