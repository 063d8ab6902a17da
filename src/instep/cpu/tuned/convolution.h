#pragma once

#include "instep/cpu/tuned/images.h"

namespace instep::cpu::tuned {

struct Convolution {
  // One way to find each of the three arrays from the other two. A bias may be null.
  struct Method {
    using Apply = void (*)(const Convolution& c, const Array& x, const Array& filter,
                           const float* bias, const Array& out);
    Apply response;
    Apply image;
    void (*filter)(const Convolution& c, const Array& image, const Array& response,
                   const Array& out);
  };

  // Where in the image each dimension of the filter reaches.
  std::vector<Extent> extents(Offsets filter, Offsets response) const;

  Offsets stride;
  Offsets padding;
  Offsets dilation;
  int64_t groups = 1;
  ParallelFor parallel_for;
};

// As products, whose left or right operand addresses the image's patches in place.
extern const Convolution::Method kByProducts;

}  // namespace instep::cpu::tuned
