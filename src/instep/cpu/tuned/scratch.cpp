#include "instep/cpu/tuned/scratch.h"

#include <cstdlib>
#include <memory>
#include <new>
#include <sys/mman.h>

namespace instep::cpu::tuned {
namespace {

constexpr int64_t kHugePage = 2 << 20;
constexpr int64_t kStackFloats = 8 * kHugePage / sizeof(float);

float* allocate(int64_t count, int64_t alignment) {
  void* memory = std::aligned_alloc(alignment, round_up(count * sizeof(float), alignment));
  if (!memory) throw std::bad_alloc();
  return static_cast<float*>(memory);
}

struct Stack {
  // In a huge page, a packed block spreads evenly over the cache's sets.
  Stack() { madvise(memory.get(), kStackFloats * sizeof(float), MADV_HUGEPAGE); }

  std::unique_ptr<float, void (*)(void*)> memory{allocate(kStackFloats, kHugePage), std::free};
  int64_t used = 0;
};

Stack& stack() {
  thread_local Stack own;
  return own;
}

}  // namespace

Scratch::Scratch(int64_t count) {
  if (count == 0) return;
  count = round_up(count + 1, kLineFloats);
  Stack& own = stack();
  if (own.used + count > kStackFloats) {
    data_ = allocate(count, kLineFloats * sizeof(float));
    return;
  }
  data_ = own.memory.get() + own.used;
  stacked_ = count;
  own.used += count;
}

Scratch::~Scratch() {
  if (!data_) return;
  if (stacked_ == 0) std::free(data_);
  stack().used -= stacked_;
}

}  // namespace instep::cpu::tuned
