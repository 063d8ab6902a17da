#pragma once

// For what PyTorch would take apart into many ops, and the device keeps whole with a derivative of
// its own.

#include <functional>

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/custom_function.h>

namespace instep::device {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// Whether all that are defined are ordinary tensors of one device, with elements. Subclasses,
// dispatch modes, torch.func and forward derivatives know only PyTorch's ops.
bool are_ordinary(at::TensorList tensors);

// Whether the kernels in cpu/simd can take this tensor.
bool suits_tuned_kernels(const at::Tensor& x);

// Whether Adam's fused op gives these what its loop over them would.
bool suit_fused_adam(const variable_list& weights, const variable_list& grads,
                     const variable_list& means, const variable_list& squares,
                     const variable_list& counts);

// One of the ops that lower/ops defines.
class OwnOp {
 public:
  explicit OwnOp(const char* name)
      : handle_(c10::Dispatcher::singleton().findSchemaOrThrow(name, "")) {}

  // An undefined tensor stands for None.
  variable_list operator()(torch::jit::Stack arguments) const;

 private:
  c10::OperatorHandle handle_;
};

// The gradients of `formula`, in a form that can be differentiated again, for `create_graph`.
variable_list differentiate_by_formula(
    variable_list inputs, const variable_list& grads,
    const std::function<variable_list(const variable_list&)>& formula);

}  // namespace instep::device
