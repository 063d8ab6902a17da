#pragma once

#include "instep/hlo/builder.h"

namespace instep::hlo {

// How a kernel slides along one spatial dimension.
struct Slide {
  int64_t stride = 1;
  // Zeros before and after the input. Negative padding removes elements.
  int64_t low = 0;
  int64_t high = 0;
  // The distance between neighbouring elements of each operand, once zeros are put between them.
  int64_t input_dilation = 1;
  int64_t kernel_dilation = 1;
};

// Each group of the kernel's outputs sees only its own part of the input's features, or of its
// batch.
struct ConvolutionGroups {
  int64_t features = 1;
  int64_t batch = 1;
};

// [batch, features, space...] by [outputs, features, space...] gives [batch, outputs, space...].
Value convolution(Value x, Value kernel, const std::vector<Slide>& slides, ConvolutionGroups groups,
                  DType result);

}  // namespace instep::hlo
