#pragma once

// PyTorch's three transforms, with its arguments, as complex transforms along one dimension each.

#include <ATen/core/Tensor.h>

namespace instep::device {

at::Tensor transform_complex(const at::Tensor& x, at::IntArrayRef dims, int64_t normalization,
                             bool is_forward);
at::Tensor transform_real(const at::Tensor& x, at::IntArrayRef dims, int64_t normalization,
                          bool is_one_sided);
at::Tensor transform_to_real(const at::Tensor& x, at::IntArrayRef dims, int64_t normalization,
                             int64_t length);

}  // namespace instep::device
