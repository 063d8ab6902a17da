#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace instep::parallel {

// Runs an op on each rank's parts of its operands, if its rule allows. If not, it returns false and
// leaves the stack alone. Either way it may have joined some of them.
bool run_by_parts(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace instep::parallel
