#pragma once

// Where a split activation is joined though no op needs it, so that one replica can read it alone.

#include <vector>

#include <ATen/core/Tensor.h>

namespace instep::parallel {

// But for those that are split along their last dimension, as logits are.
void join_outputs(const std::vector<at::Tensor>& outputs);

// From now on, as each arrives.
void join_gradients_of(const at::Tensor& parameter);

}  // namespace instep::parallel
