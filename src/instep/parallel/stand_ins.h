#pragma once

// A pipeline's stage runs the code around its blocks on stand-ins for what other stages have.

#include <ATen/core/Tensor.h>

namespace instep::parallel {

// Says that `x`, and all that follows from it, has no true values.
void mark_stand_in(const at::Tensor& x, int32_t number);
// The highest number of a stand-in that any of them follows from, or -1.
int32_t stand_in_behind(const std::vector<at::Tensor>& tensors);

}  // namespace instep::parallel
