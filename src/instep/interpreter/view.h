#pragma once

#include <optional>

#include <c10/util/SmallVector.h>

#include "instep/hlo/type.h"

namespace instep::interpreter {

// Where an array's elements lie in one of a routine's areas of memory. Moving data is free until
// something reads it. The offset and the strides are in bytes.
struct View {
  // Without gaps, and with its dimensions in that order.
  static View packed(int area, hlo::Type type, const hlo::Dims& order);
  static View row_major(int area, const hlo::Type& type) {
    return packed(area, type, hlo::dim_range(0, type.rank()));
  }

  int64_t count() const { return hlo::element_count(type.shape); }
  bool is_row_major() const;
  // Its dimensions, from the outermost in memory. Those that do not move come first.
  hlo::Dims order() const;

  View transposed(const hlo::Dims& permutation) const;
  View broadcast(const hlo::Shape& shape, const hlo::Dims& dims) const;
  // `size` elements from `start` on. The step may be negative.
  View sliced(int64_t dim, int64_t start, int64_t size, int64_t step = 1) const;
  // Nothing if that takes a copy.
  std::optional<View> reshaped(const hlo::Shape& shape) const;

  int area = 0;
  int64_t offset = 0;
  hlo::Type type;
  hlo::Shape strides;
};

// The elements of a view in one line, with its dimensions in a given order.
class Walk {
 public:
  Walk(const View& view, const hlo::Dims& order);

  int area() const { return area_; }
  int64_t offset() const { return offset_; }
  int64_t width() const { return width_; }
  bool is_dense() const { return axes_.size() == 1 && axes_[0].stride == width_; }
  bool is_one_element() const { return axes_.size() == 1 && axes_[0].stride == 0; }

  // Elements [start, start + count), where they lie if they are neighbours, or else in `spare`.
  const std::byte* load(const std::byte* area, int64_t start, int64_t count,
                        std::byte* spare) const;
  void store(std::byte* area, int64_t start, int64_t count, const std::byte* elements) const;

 private:
  struct Axis {
    int64_t size;
    int64_t stride;
  };

  // Calls `action` with the offset and the length of each stretch along the innermost axis.
  template <class Action>
  void for_each_run(int64_t start, int64_t count, Action action) const;

  int area_;
  int64_t offset_;
  int64_t width_;
  // The innermost comes first.
  c10::SmallVector<Axis, 4> axes_;
};

}  // namespace instep::interpreter
