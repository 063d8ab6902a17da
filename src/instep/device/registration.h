#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "instep/device/op.h"

namespace instep::device {

// Registers every lowering under the XLA key, with the in-place and out= forms of its op.
void register_lowerings();

// Gives functional ops that got their kernels elsewhere, such as "aten::renorm", those forms too.
void register_other_forms(const std::vector<std::string>& names);

// Records an op, or else runs it on the CPU.
void run(Op& op, const c10::OperatorHandle& handle, torch::jit::Stack& stack);

}  // namespace instep::device
