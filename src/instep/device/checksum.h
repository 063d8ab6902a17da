#pragma once

#include <ATen/core/Tensor.h>

namespace instep::device {

// A hash of a tensor's bits in the order of its memory, which goes as fast as memory is read. It
// waits for a tensor on the device.
uint64_t checksum(const at::Tensor& tensor);

}  // namespace instep::device
