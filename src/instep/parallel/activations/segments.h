#pragma once

// Activations whose last dimension is made of segments that are each divided in their own way, or
// not at all: a fused projection of many query heads and few key heads, and its gradient.

#include <optional>
#include <span>

#include <ATen/core/dispatch/Dispatcher.h>

#include "instep/parallel/activations/rules.h"

namespace instep::parallel {

// The same view of the one segment that `x` lies in. Any other tensor is returned as it is.
at::Tensor within_segment(const at::Tensor& x);

// The results of an op that makes such an activation, or can work on one without joining it.
std::optional<torch::jit::Stack> run_by_segments(const c10::OperatorHandle& op, const Rule& rule,
                                                 std::span<const c10::IValue> arguments);

}  // namespace instep::parallel
