#pragma once

// The dispatcher's kernels for each form of an op.

#include <ATen/core/dispatch/Dispatcher.h>

#include "instep/lower/lowering.h"

namespace instep::device {

c10::BoxedKernel lowered_kernel(const c10::OperatorHandle& op, const lower::Lowering& lowering);

// Both are the functional form and a copy, which is free when it covers the whole storage.
c10::BoxedKernel out_kernel(const c10::OperatorHandle& functional);
c10::BoxedKernel in_place_kernel(const c10::OperatorHandle& functional);

}  // namespace instep::device
