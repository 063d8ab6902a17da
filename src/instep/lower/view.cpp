#include "instep/lower/view.h"

#include <algorithm>
#include <ranges>

#include "instep/hlo/ops.h"

namespace instep::lower {

using namespace hlo;

namespace {

Dims sorted(Dims dims) {
  std::ranges::sort(dims);
  return dims;
}

// The permutation that takes an array with dimensions `from` to one with dimensions `to`.
Dims reordering(const Dims& from, const Dims& to) {
  Dims permutation;
  for (const int64_t dim : to) permutation.push_back(std::ranges::find(from, dim) - from.begin());
  return permutation;
}

}  // namespace

Dims memory_order(std::span<const int64_t> sizes, std::span<const int64_t> strides) {
  // A dimension that does not move has no say, and keeps its place.
  Dims order = dim_range(0, std::ssize(sizes));
  Dims places = order;
  std::erase_if(places, [&](int64_t dim) { return sizes[dim] <= 1 || strides[dim] == 0; });
  Dims moving = places;
  std::ranges::stable_sort(moving, std::greater(), [&](int64_t dim) { return strides[dim]; });
  for (size_t i = 0; i < places.size(); ++i) order[places[i]] = moving[i];
  return order;
}

Shape dense_strides(const Shape& sizes, const Dims& order) {
  Shape strides(sizes.size());
  int64_t stride = 1;
  for (const int64_t dim : std::views::reverse(order)) {
    strides[dim] = stride;
    stride *= std::max<int64_t>(sizes[dim], 1);
  }
  return strides;
}

View::View(std::span<const int64_t> sizes, std::span<const int64_t> strides, int64_t offset,
           int64_t capacity, bool keeps_dims)
    : sizes_(sizes.begin(), sizes.end()),
      strides_(strides.begin(), strides.end()),
      offset_(offset),
      moving_(memory_order(sizes, strides)) {
  std::erase_if(moving_, [&](int64_t dim) { return sizes_[dim] == 1 || strides_[dim] == 0; });
  if (element_count(sizes_) == 0) return;
  if (keeps_dims) find_block(capacity, /*merges=*/false);
  if (!is_block_) find_block(capacity, /*merges=*/true);
}

void View::find_block(int64_t capacity, bool merges) {
  extents_ = steps_ = start_ = block_ = {};
  for (const int64_t dim : moving_) {
    if (merges && !steps_.empty() && steps_.back() == strides_[dim] * sizes_[dim]) {
      steps_.back() = strides_[dim];  // It continues the dimension before it.
      block_.back() *= sizes_[dim];
    } else {
      steps_.push_back(strides_[dim]);
      block_.push_back(sizes_[dim]);
    }
  }
  if (steps_.empty() || steps_.back() != 1) {
    steps_.push_back(1);
    block_.push_back(1);
  }
  int64_t outer = capacity;
  for (size_t i = 0; i < steps_.size(); outer = steps_[i++]) {
    if (outer % steps_[i] != 0) return;
    extents_.push_back(outer / steps_[i]);
    start_.push_back(offset_ % outer / steps_[i]);
    if (start_[i] + block_[i] > extents_[i]) return;
  }
  is_block_ = true;
}

Values View::block_start(Builder& builder, Value offset) const {
  Values start;
  for (size_t i = 0; i < steps_.size(); ++i) {
    const bool is_fixed = !offset || block_[i] == extents_[i];
    start.push_back(is_fixed ? integer_constant(builder, DType::kI64, start_[i])
                             : offset / steps_[i] % extents_[i]);
  }
  return start;
}

Value View::positions(Builder& builder, Value offset) const {
  const Type type{DType::kI64, pick(sizes_, moving_)};
  Value position =
      broadcast_to(offset ? offset : integer_constant(builder, DType::kI64, offset_), type.shape);
  for (int64_t i = 0; i < type.rank(); ++i) {
    position = position + iota(builder, type, i) * strides_[moving_[i]];
  }
  return unsqueeze(position, type.rank());
}

Value View::read(Value storage, Value offset) const {
  Value x;
  if (is_whole()) {
    x = storage;
  } else if (!is_block_) {
    x = gather(flatten(storage), positions(storage.builder(), offset));
  } else if (offset) {
    x = dynamic_slice(reshape(storage, extents_), block_start(storage.builder(), offset), block_);
  } else {
    Shape limit = start_;
    for (size_t i = 0; i < limit.size(); ++i) limit[i] += block_[i];
    x = slice(reshape(storage, extents_), start_, limit);
  }
  const Dims in_order = sorted(moving_);
  if (in_order != moving_) {
    x = transpose(reshape(x, pick(sizes_, moving_)), reordering(moving_, in_order));
  }
  if (x.count() == element_count(sizes_)) return reshape(x, sizes_);
  return broadcast_in_dim(reshape(x, pick(sizes_, in_order)), sizes_, in_order);
}

Value View::write(Value storage, Value offset, Value update) const {
  const Dims in_order = sorted(moving_);
  if (update.count() != element_count(pick(sizes_, moving_))) {
    // Only fills reach here: where a view repeats an element, they write it one value.
    Shape limit(sizes_.size(), 1);
    for (const int64_t dim : moving_) limit[dim] = sizes_[dim];
    update = slice(update, Shape(sizes_.size(), 0), limit);
  }
  if (in_order != moving_) {
    update = transpose(reshape(update, pick(sizes_, in_order)), reordering(in_order, moving_));
  }
  Builder& builder = update.builder();
  if (is_whole()) return reshape(update, storage.shape());
  if (is_block_) {
    return reshape(dynamic_update_slice(reshape(storage, extents_), reshape(update, block_),
                                        block_start(builder, offset)),
                   storage.shape());
  }
  return reshape(
      scatter(flatten(storage), positions(builder, offset), reshape(update, pick(sizes_, moving_)),
              [](Value /*old*/, Value fresh) { return fresh; }),
      storage.shape());
}

}  // namespace instep::lower
