#pragma once

#include <ATen/core/Tensor.h>

namespace instep::device {

// PyTorch's cross_entropy_loss. On the CPU, large logits get no log-probabilities and no one-hot
// gradient beside them.
at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& target,
                         const std::optional<at::Tensor>& weight, int64_t reduction,
                         c10::SymInt ignored, double smoothing);

}  // namespace instep::device
