#include "instep/interpreter/view.h"

#include <algorithm>
#include <cstring>
#include <ranges>

#include <ATen/TensorUtils.h>

#include "instep/interpreter/elementwise.h"

namespace instep::interpreter {
namespace {

template <class Word>
INSTEP_VECTORIZED void copy_run(std::byte* to, int64_t to_stride, const std::byte* from,
                                int64_t from_stride, int64_t count) {
  if (from_stride == 0 && to_stride == sizeof(Word)) {
    const Word element = *reinterpret_cast<const Word*>(from);
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) reinterpret_cast<Word*>(to)[i] = element;
  } else if (from_stride == sizeof(Word) && to_stride == sizeof(Word)) {
    std::memcpy(to, from, count * sizeof(Word));
  } else {
    for (int64_t i = 0; i < count; ++i)
      std::memcpy(to + i * to_stride, from + i * from_stride, sizeof(Word));
  }
}

auto run_copier(int64_t width) {
  using Copier = void (*)(std::byte*, int64_t, const std::byte*, int64_t, int64_t);
  return with_word(width, []<class Word>(Word) -> Copier { return copy_run<Word>; });
}

}  // namespace

View View::packed(int area, hlo::Type type, const hlo::Dims& order) {
  hlo::Shape strides(type.rank());
  int64_t stride = byte_size(type.dtype);
  for (const int64_t dim : std::views::reverse(order)) {
    strides[dim] = stride;
    stride *= type.shape[dim];
  }
  return {.area = area, .type = std::move(type), .strides = std::move(strides)};
}

bool View::is_row_major() const {
  int64_t stride = byte_size(type.dtype);
  for (int64_t dim = type.rank(); dim-- > 0; stride *= type.shape[dim]) {
    if (type.shape[dim] > 1 && strides[dim] != stride) return false;
  }
  return true;
}

hlo::Dims View::order() const {
  hlo::Dims dims = hlo::dim_range(0, type.rank());
  std::ranges::stable_sort(dims, std::greater(), [&](int64_t dim) {
    const bool moves = type.shape[dim] > 1 && strides[dim] != 0;
    return moves ? std::abs(strides[dim]) : std::numeric_limits<int64_t>::max();
  });
  return dims;
}

View View::transposed(const hlo::Dims& permutation) const {
  return {area,
          offset,
          {type.dtype, hlo::pick(type.shape, permutation)},
          hlo::pick(strides, permutation)};
}

View View::broadcast(const hlo::Shape& shape, const hlo::Dims& dims) const {
  View wider{area, offset, {type.dtype, shape}, hlo::Shape(shape.size())};
  for (size_t dim = 0; dim < dims.size(); ++dim) {
    if (type.shape[dim] > 1) wider.strides[dims[dim]] = strides[dim];
  }
  return wider;
}

View View::sliced(int64_t dim, int64_t start, int64_t size, int64_t step) const {
  View part = *this;
  part.offset += start * strides[dim];
  part.type.shape[dim] = size;
  part.strides[dim] *= step;
  return part;
}

std::optional<View> View::reshaped(const hlo::Shape& shape) const {
  std::optional steps = at::detail::computeStride(type.shape, strides, at::IntArrayRef(shape));
  if (!steps) return std::nullopt;
  return View{area, offset, {type.dtype, shape}, *std::move(steps)};
}

Walk::Walk(const View& view, const hlo::Dims& order)
    : area_(view.area), offset_(view.offset), width_(byte_size(view.type.dtype)) {
  for (const int64_t dim : std::views::reverse(order)) {
    const Axis axis{.size = view.type.shape[dim], .stride = view.strides[dim]};
    if (axis.size == 1) continue;
    if (!axes_.empty() && axes_.back().size * axes_.back().stride == axis.stride) {
      axes_.back().size *= axis.size;
    } else {
      axes_.push_back(axis);
    }
  }
  if (axes_.empty()) axes_.push_back({.size = 1, .stride = width_});
}

template <class Action>
void Walk::for_each_run(int64_t start, int64_t count, Action action) const {
  c10::SmallVector<int64_t, 4> place;
  int64_t offset = offset_;
  for (const Axis& axis : axes_) {
    offset += place.emplace_back(start % axis.size) * axis.stride;
    start /= axis.size;
  }
  while (true) {
    const int64_t length = std::min(count, axes_[0].size - place[0]);
    action(offset, length);
    count -= length;
    if (count == 0) return;
    for (size_t i = 0; i == 0 || place[i] == axes_[i].size; ++i) {
      offset += axes_[i + 1].stride - place[i] * axes_[i].stride;
      place[i] = 0;
      ++place[i + 1];
    }
  }
}

const std::byte* Walk::load(const std::byte* area, int64_t start, int64_t count,
                            std::byte* spare) const {
  if (is_dense()) return area + offset_ + start * width_;
  const auto copy = run_copier(width_);
  const std::byte* found = spare;
  for_each_run(start, count, [&](int64_t offset, int64_t length) {
    if (length == count && axes_[0].stride == width_) {
      found = area + offset;
      return;
    }
    copy(spare, width_, area + offset, axes_[0].stride, length);
    spare += length * width_;
  });
  return found;
}

void Walk::store(std::byte* area, int64_t start, int64_t count, const std::byte* elements) const {
  const auto copy = run_copier(width_);
  for_each_run(start, count, [&](int64_t offset, int64_t length) {
    copy(area + offset, axes_[0].stride, elements, width_, length);
    elements += length * width_;
  });
}

}  // namespace instep::interpreter
