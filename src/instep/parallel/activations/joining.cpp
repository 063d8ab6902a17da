#include "instep/parallel/activations/joining.h"

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include "instep/parallel/activations/split.h"

namespace instep::parallel {
namespace {

struct JoinGradient : torch::autograd::FunctionPreHook {
  collective::Tensors operator()(const collective::Tensors& grads) override {
    if (grads[0].defined()) device::join(grads[0]);
    return grads;
  }
};

}  // namespace

void join_outputs(const std::vector<at::Tensor>& outputs) {
  for (const at::Tensor& x : outputs) {
    const auto split = Split::of(x);
    const std::optional<Place> place = split ? split->place_in(x) : std::nullopt;
    if (!place || place->dim != x.dim() - 1) device::join(x);
  }
}

void join_gradients_of(const at::Tensor& parameter) {
  // Tensor::register_hook would drop the hooks that Python has registered.
  torch::autograd::impl::materialize_autograd_meta(parameter)->hooks_.push_back(
      std::make_unique<JoinGradient>());
}

}  // namespace instep::parallel
