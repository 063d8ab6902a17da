#pragma once

// Attention whose query heads are split, while its key/value heads are too few to be. Each rank
// then works with a copy of those that its own queries read.

#include <optional>
#include <span>

#include <ATen/core/dispatch/Dispatcher.h>

namespace instep::parallel {

// The results of attention or its derivative. Nothing if no head needs copying.
std::optional<torch::jit::Stack> attend_with_copied_heads(const c10::OperatorHandle& op,
                                                          std::span<const c10::IValue> arguments);

// The gradient of a head is a sum over its copies, which lie on some of the ranks each. This does
// such a `sum`, of a view that is split across several dimensions, and sends only its result.
std::optional<torch::jit::Stack> sum_over_copies(const c10::OperatorHandle& op,
                                                 std::span<const c10::IValue> arguments);

}  // namespace instep::parallel
