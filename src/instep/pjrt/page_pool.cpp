#include "instep/pjrt/page_pool.h"

#include <algorithm>
#include <limits>
#include <sys/mman.h>

namespace instep::pjrt {

void* PagePool::allocate(size_t bytes) { return lend(bytes, thrifts_ > 0 ? bytes : 0); }

void* PagePool::allocate_at_least(size_t bytes) {
  return lend(bytes, std::numeric_limits<size_t>::max());
}

void* PagePool::lend(size_t bytes, size_t most_excess) {
  bytes = (bytes + kPageSize - 1) / kPageSize * kPageSize;
  const std::scoped_lock lock(mutex_);
  auto spare = std::ranges::find(spare_, bytes, &Block::bytes);
  if (spare == spare_.end() && most_excess > 0) {
    // The difference wraps for one that is too small.
    spare =
        std::ranges::min_element(spare_, {}, [&](const Block& each) { return each.bytes - bytes; });
  }
  Block block{.bytes = bytes};
  if (spare != spare_.end() && spare->bytes >= bytes && spare->bytes - bytes <= most_excess) {
    block = *spare;
    usage_.spare -= block.bytes;
    spare_.erase(spare);
  } else {
    const size_t needed = usage_.in_use + bytes;
    const size_t peak = std::max(usage_.peak, needed);
    constexpr size_t kSlack = size_t{32} << 20U;
    shrink_spare_to(peak - std::min(peak, needed + excess_) + std::max(kSlack, peak / 16));
    block.address = map(bytes);
    if (!block.address) return nullptr;
  }
  in_use_.emplace(block.address, Loan{.block_bytes = block.bytes, .used_bytes = bytes});
  excess_ += block.bytes - bytes;
  usage_.in_use += bytes;
  usage_.peak = std::max(usage_.peak, usage_.in_use);
  return block.address;
}

bool PagePool::release(void* address) {
  const std::scoped_lock lock(mutex_);
  const auto found = in_use_.find(address);
  if (found == in_use_.end()) return false;
  const auto [block_bytes, used_bytes] = found->second;
  spare_.push_front({.address = address, .bytes = block_bytes});
  excess_ -= block_bytes - used_bytes;
  usage_.in_use -= used_bytes;
  usage_.spare += block_bytes;
  ++release_count(used_bytes);
  released_.notify_all();
  in_use_.erase(found);
  return true;
}

uint64_t& PagePool::release_count(size_t bytes) {
  return releases_[(bytes + kPageSize - 1) / kPageSize % releases_.size()];
}

uint64_t PagePool::releases(size_t bytes) {
  const std::scoped_lock lock(mutex_);
  return release_count(bytes);
}

void PagePool::await_release(size_t bytes, uint64_t seen) {
  std::unique_lock lock(mutex_);
  released_.wait_for(lock, std::chrono::milliseconds(50),
                     [&] { return release_count(bytes) > seen; });
}

PagePool::Usage PagePool::usage() {
  const std::scoped_lock lock(mutex_);
  return usage_;
}

void PagePool::reset_peak() {
  const std::scoped_lock lock(mutex_);
  usage_.peak = usage_.in_use;
}

void PagePool::drop_spare_blocks() {
  const std::scoped_lock lock(mutex_);
  shrink_spare_to(0);
}

void* PagePool::map(size_t bytes) {
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (address == MAP_FAILED) {
    if (spare_.empty()) return nullptr;
    shrink_spare_to(0);
    return map(bytes);
  }
  madvise(address, bytes, MADV_HUGEPAGE);
  // A forked data loader cannot use the device, and sharing would make each step copy its pages.
  madvise(address, bytes, MADV_DONTFORK);
  return address;
}

void PagePool::shrink_spare_to(size_t bytes) {
  for (; usage_.spare > bytes; spare_.pop_back()) {
    munmap(spare_.back().address, spare_.back().bytes);
    usage_.spare -= spare_.back().bytes;
  }
}

}  // namespace instep::pjrt
