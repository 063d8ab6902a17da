#pragma once

#include <algorithm>

#include "instep/cpu/tuned/matrix.h"

namespace instep::cpu::tuned {

// Uninitialized floats, aligned to a cache line, for the length of a scope. Small ones come from a
// stack that each thread keeps, so they are still mapped and often still cached.
class Scratch {
 public:
  explicit Scratch(int64_t count);
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  float* data() const { return data_; }

 private:
  float* data_ = nullptr;
  // Zero if it is on the heap.
  int64_t stacked_ = 0;
};

// Such memory as a matrix with contiguous rows.
class ScratchMatrix {
 public:
  ScratchMatrix(int64_t height, int64_t width) : ScratchMatrix(height, width, spread(width)) {}
  ScratchMatrix(int64_t height, int64_t width, int64_t stride)
      : stride_(stride),
        memory_(height * stride),
        rows_(offsets_of({height, stride})),
        columns_(offsets_of({width, 1})) {}

  int64_t stride() const { return stride_; }
  float* row(int64_t i) const { return memory_.data() + i * stride_; }
  Matrix whole() const { return {memory_.data(), rows_, columns_}; }
  Matrix top(int64_t count) const { return whole().with_rows(0, count); }
  // The corner that has the shape of `other`.
  Matrix like(const Matrix& other) const {
    return top(other.height()).with_columns(0, other.width());
  }
  void clear() const { std::fill_n(row(0), rows_.size() * stride_, 0.F); }

 private:
  int64_t stride_;
  Scratch memory_;
  Table rows_;
  Table columns_;
};

}  // namespace instep::cpu::tuned
