#pragma once

#include <numeric>

#include "instep/lower/arrays.h"

namespace instep::lower {

// `count` windows that together cover `size` elements, as rows of equal length.
struct AdaptiveWindows {
  AdaptiveWindows(int64_t size, int64_t count) {
    require(size > 0 && count > 0, "no windows");
    const int64_t longest = (size + 2 * count - std::gcd(size, count) - 1) / count;
    const Value window = places({count, 1}, 0);
    start = window * size / count;
    end = ((window + 1) * size + (count - 1)) / count;
    index = start + places({1, longest}, 1);
  }

  Value start;
  Value end;
  // It runs past `end` in the shorter windows.
  Value index;
};

}  // namespace instep::lower
