#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace instep::device {

// Programs have no complex dtype. This records the common ops on complex tensors as ops on their
// two parts. Returns false, with the stack unchanged, for any other op or arguments.
bool run_on_real_parts(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace instep::device
