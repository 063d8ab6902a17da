#include "instep/interpreter/arena.h"

#include <iterator>

namespace instep::interpreter {
namespace {

int64_t aligned(int64_t bytes) {
  return (bytes + Arena::kAlignment - 1) / Arena::kAlignment * Arena::kAlignment;
}

}  // namespace

int64_t Arena::take(int64_t bytes) {
  bytes = aligned(bytes);
  if (bytes == 0) return 0;
  auto best = gaps_.end();
  for (auto gap = gaps_.begin(); gap != gaps_.end(); ++gap) {
    if (gap->second >= bytes && (best == gaps_.end() || gap->second < best->second)) best = gap;
  }
  if (best == gaps_.end()) {
    const bool ends_in_gap =
        !gaps_.empty() && gaps_.rbegin()->first + gaps_.rbegin()->second == size_;
    const int64_t offset = ends_in_gap ? gaps_.extract(std::prev(gaps_.end())).key() : size_;
    size_ = offset + bytes;
    return offset;
  }
  const auto [offset, size] = *best;
  gaps_.erase(best);
  if (size > bytes) gaps_.emplace(offset + bytes, size - bytes);
  return offset;
}

void Arena::give_back(int64_t offset, int64_t bytes) {
  bytes = aligned(bytes);
  if (bytes == 0) return;
  if (const auto next = gaps_.extract(offset + bytes)) bytes += next.mapped();
  const auto gap = gaps_.emplace(offset, bytes).first;
  if (gap == gaps_.begin()) return;
  if (auto& [start, size] = *std::prev(gap); start + size == offset) {
    size += bytes;
    gaps_.erase(gap);
  }
}

}  // namespace instep::interpreter
