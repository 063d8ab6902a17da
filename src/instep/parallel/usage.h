#pragma once

#include <algorithm>

#include <ATen/ops/tensor.h>

#include "instep/collective/collective.h"

namespace instep::parallel {

// A parameter that no replica used must keep no gradient, or the optimizer would decay it. So a
// flag for each travels with the gradients, and a replica that lacks one reads them.
class Usage {
 public:
  explicit Usage(const collective::Tensors& grads) {
    for (const at::Tensor& grad : grads) flags_.push_back(grad.defined() ? 1 : 0);
  }

  // This replica's, on the host.
  at::Tensor flags() const { return at::tensor(flags_, at::kFloat); }

  // Takes the mean of all replicas' flags. Reading it ends the step, so it does only if it must.
  void merge(const at::Tensor& mean) {
    if (std::ranges::find(flags_, 0.0F) == flags_.end()) return;
    const at::Tensor host = mean.cpu().contiguous();
    std::copy_n(host.const_data_ptr<float>(), flags_.size(), flags_.begin());
  }

  bool is_used(size_t index) const { return flags_[index] > 0; }

 private:
  std::vector<float> flags_;
};

}  // namespace instep::parallel
