#pragma once

#include <span>

#include "instep/hlo/builder.h"

namespace instep::lower {

// A tensor's dimensions from the largest stride to the smallest.
hlo::Dims memory_order(std::span<const int64_t> sizes, std::span<const int64_t> strides);
// The strides of a dense tensor whose dimensions lie in that order.
hlo::Shape dense_strides(const hlo::Shape& sizes, const hlo::Dims& order);

// Turns a tensor's sizes, strides and offset into ops on the array that its storage holds.
//
// Most views are a block of that array, once it is given a suitable shape; those become a slice.
// The others (diagonals, overlapping windows) become a gather.
class View {
 public:
  // `capacity` is the number of elements in the storage. With `keeps_dims`, neighbouring dimensions
  // are merged only if the view is no block otherwise.
  View(std::span<const int64_t> sizes, std::span<const int64_t> strides, int64_t offset,
       int64_t capacity, bool keeps_dims = false);

  // Whether it shows each element of the storage.
  bool is_whole() const { return is_block_ && block_ == extents_; }
  bool is_block() const { return is_block_; }

  // `offset` is a scalar that stands in for the constructor's, or null to use that one. It may be
  // any offset for which `is_block` is the same.
  hlo::Value read(hlo::Value storage, hlo::Value offset) const;
  // Returns the new storage, in the old one's shape.
  hlo::Value write(hlo::Value storage, hlo::Value offset, hlo::Value update) const;

 private:
  void find_block(int64_t capacity, bool merges);
  hlo::Values block_start(hlo::Builder& builder, hlo::Value offset) const;
  hlo::Value positions(hlo::Builder& builder, hlo::Value offset) const;

  hlo::Shape sizes_;
  hlo::Shape strides_;
  int64_t offset_;
  // The dimensions that move through the storage, outermost first. The rest repeat one element.
  hlo::Dims moving_;

  bool is_block_ = false;
  // The storage's shape, the stride of each of its dimensions, and the block's place in it.
  hlo::Shape extents_;
  hlo::Shape steps_;
  hlo::Shape start_;
  hlo::Shape block_;
};

}  // namespace instep::lower
