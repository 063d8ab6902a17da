#pragma once

#include "instep/hlo/reduction.h"

namespace instep::hlo {

// How a window slides along one dimension. Negative padding removes elements.
struct Window {
  int64_t size = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t low = 0;
  int64_t high = 0;

  int64_t span() const { return (size - 1) * dilation + 1; }
};

// Reduces each window of several arrays together, as `reduce` does. The windows are those of the
// last dimensions, and the padding holds the initial values.
Values reduce_windows(const Values& inputs, const Values& initial, std::vector<Window> windows,
                      const Builder::Body& body);
Value reduce_windows(Value x, Value initial, const std::vector<Window>& windows,
                     const Combine& combine);

// Each element combined with all before it along `dim`.
Value scan(Value x, Value initial, int64_t dim, const Combine& combine);

}  // namespace instep::hlo
