#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace instep::device {

// Copies the arguments to the CPU, runs the op there and copies the results back.
void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack& stack);

// Likewise, for an op that the device cannot run. It is counted, and warned of once, unless all
// that it did was to compute integers from data that the host already had.
void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace instep::device
