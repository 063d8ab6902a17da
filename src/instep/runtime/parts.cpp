#include "instep/runtime/parts.h"

#include <algorithm>

namespace instep::runtime {
namespace {

struct StretchWalk {
  // The slice that starts there holds dimension `dim` and those after it.
  void descend(int64_t dim, size_t in_whole, size_t whole_bytes, size_t in_part,
               size_t part_bytes) const {
    if (dim == whole.rank()) return clip({in_whole, in_part, whole_bytes});
    whole_bytes /= whole.shape[dim];
    part_bytes /= part.shape[dim];
    const auto first = static_cast<size_t>(tile[dim] * part.shape[dim]);
    const auto last = std::min<size_t>(first + part.shape[dim], whole.shape[dim]);
    if (first >= last) return;
    if (std::equal(part.shape.begin() + dim + 1, part.shape.end(), whole.shape.begin() + dim + 1) &&
        std::all_of(tile.begin() + dim + 1, tile.end(), [](int64_t i) { return i == 0; })) {
      return clip({in_whole + first * whole_bytes, in_part, (last - first) * whole_bytes});
    }
    for (size_t i = std::max(first, (std::max(begin, in_whole) - in_whole) / whole_bytes);
         i < last && in_whole + i * whole_bytes < end; ++i) {
      descend(dim + 1, in_whole + i * whole_bytes, whole_bytes, in_part + (i - first) * part_bytes,
              part_bytes);
    }
  }

  void clip(Stretch all) const {
    const size_t from = std::max(all.in_whole, begin);
    const size_t to = std::min(all.in_whole + all.size, end);
    if (from < to) visit({from, all.in_part + (from - all.in_whole), to - from});
  }

  const hlo::Type& whole;
  const hlo::Type& part;
  const hlo::Shape& tile;
  size_t begin;
  size_t end;
  const std::function<void(Stretch)>& visit;
};

}  // namespace

void for_each_stretch(const hlo::Type& whole, const hlo::Type& part, const hlo::Shape& tile,
                      size_t begin, size_t end, const std::function<void(Stretch)>& visit) {
  if (whole.bytes() == 0) return;
  StretchWalk{whole, part, tile, begin, end, visit}.descend(0, 0, whole.bytes(), 0, part.bytes());
}

}  // namespace instep::runtime
