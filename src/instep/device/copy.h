#pragma once

#include <ATen/core/Tensor.h>

namespace instep::device {

// copy_, for two tensors of which at least one is on the device.
void copy(const at::Tensor& destination, const at::Tensor& source);

// Gives an out= argument the sizes of `result`, and its strides if it had to be resized.
void resize_output(const at::Tensor& out, const at::Tensor& result);

}  // namespace instep::device
