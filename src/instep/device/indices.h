#pragma once

#include <span>

#include <ATen/core/ivalue.h>

namespace instep::device {

// Readies the arguments of x[indices] or x[indices] = values for their lowerings. Indices move to
// the device. Masks become the positions of their true elements, which takes a read unless they
// came from the host; a lone mask whose elements all get the same values stays as it is.
void prepare_indices(std::span<c10::IValue> arguments);

}  // namespace instep::device
