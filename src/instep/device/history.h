#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "instep/device/op.h"

namespace instep::device {

// Runs `cat`. A decoding loop appends each step's tokens to a small tensor of all the earlier ones,
// whose new length would make each step a new program. Such a history is kept on the host.
void run_cat(Op& op, const c10::OperatorHandle& handle, torch::jit::Stack& stack);

}  // namespace instep::device
