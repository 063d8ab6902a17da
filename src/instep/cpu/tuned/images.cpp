#include "instep/cpu/tuned/images.h"

#include <algorithm>
#include <numeric>

namespace instep::cpu::tuned {

Table Array::points(Table outer) const {
  for (int64_t i = 0; i < spatial_rank(); ++i) outer = outer_sum(outer, along(2 + i));
  return outer;
}

int64_t Array::point_count() const {
  return std::reduce(sizes.begin() + 2, sizes.end(), int64_t{1}, std::multiplies());
}

Bordered::Bordered(const Array& x, const std::vector<Extent>& extents,
                   const ParallelFor& parallel_for, bool may_stay)
    : data_(x.data), strides_(x.strides.begin(), x.strides.end()) {
  Table strides(strides_.size(), 1);
  const int64_t channels = x.sizes[1];
  int64_t count = channels;
  int64_t origin = 0;
  bool has_border = false;
  for (int64_t i = x.spatial_rank() - 1; i >= 0; --i) {
    const int64_t before = std::max<int64_t>(-extents[i].begin, 0);
    const int64_t size = before + std::max(extents[i].end, x.sizes[2 + i]);
    has_border |= size > x.sizes[2 + i];
    strides[2 + i] = count;
    origin += before * count;
    count *= size;
  }
  if (!has_border && (may_stay || (x.strides[1] == 1 && !x.data.is_narrow()))) return;
  strides[0] = count;
  strides_ = strides;
  float* const memory = memory_.emplace(x.sizes[0] * count).data();
  float* const first = memory + origin;
  data_ = first;
  const Unfolded from = pixels_of(x);
  const Unfolded to = pixels_of({data_, x.sizes, strides});
  const int64_t pixels = std::ssize(to.rows);
  // Where the border before a pixel starts.
  const auto gap = [&](int64_t i) { return i > 0 ? first + to.rows[i - 1] + channels : memory; };
  parallel_for(pixels, kElementsForAThread / channels + 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) std::fill(gap(i), first + to.rows[i], 0.F);
    copy(from.whole().with_rows(begin, end - begin), to.whole().with_rows(begin, end - begin));
  });
  std::fill(gap(pixels), memory + x.sizes[0] * count, 0.F);
}

}  // namespace instep::cpu::tuned
