#include "instep/device/fused.h"

#include <algorithm>
#include <unordered_set>

#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/autograd/autograd.h>

#include "instep/device/device.h"
#include "instep/lower/dtype.h"

namespace instep::device {

bool are_ordinary(at::TensorList tensors) {
  const bool is_transformed = c10::impl::tls_local_dispatch_key_set().included_.has(
      c10::DispatchKey::FuncTorchDynamicLayerBackMode);
  return !is_transformed && !c10::impl::dispatch_mode_enabled() &&
         std::ranges::all_of(tensors, [&](const at::Tensor& x) {
           return !x.defined() ||
                  (x.is_xla() && x.device() == tensors[0].device() && !x.is_nested() &&
                   !x.key_set().has_any(at::kTensorSubclassLike) && x.sym_numel() > 0 &&
                   !x._fw_grad(/*level=*/0).defined() && !x.is_neg());
         });
}

bool suits_tuned_kernels(const at::Tensor& x) {
  return lower::has_tuned_kernels_for(x.scalar_type()) &&
         Device::at(x.device().index()).target().has_kernels;
}

bool suit_fused_adam(const variable_list& weights, const variable_list& grads,
                     const variable_list& means, const variable_list& squares,
                     const variable_list& counts) {
  // A weight that is listed twice takes two steps, one after the other.
  std::unordered_set<const c10::TensorImpl*> seen;
  for (size_t i = 0; i < weights.size(); ++i) {
    const std::array all{weights[i], grads.at(i), means.at(i), squares.at(i)};
    const auto fits = [&](const at::Tensor& x) {
      return x.scalar_type() == at::kFloat && x.is_same_size(all[0]);
    };
    const bool is_own_count = counts.at(i).is_cpu() && counts[i].dim() == 0 &&
                              seen.insert(counts[i].unsafeGetTensorImpl()).second;
    if (!is_own_count || !are_ordinary(all) || !std::ranges::all_of(all, fits)) return false;
  }
  return true;
}

variable_list OwnOp::operator()(torch::jit::Stack arguments) const {
  for (c10::IValue& each : arguments) {
    if (each.isTensor() && !each.toTensor().defined()) each = c10::IValue();
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  handle_.callBoxed(arguments);
  variable_list results;
  for (const c10::IValue& each : arguments)
    results.push_back(each.isNone() ? at::Tensor() : each.toTensor());
  return results;
}

variable_list differentiate_by_formula(
    variable_list inputs, const variable_list& grads,
    const std::function<variable_list(const variable_list&)>& formula) {
  const auto is_wanted = [](const at::Tensor& x) { return x.defined() && x.requires_grad(); };
  variable_list wanted;
  for (at::Tensor& x : inputs) {
    // One input may be another, or be made from it.
    if (is_wanted(x)) wanted.push_back(x = x.alias());
  }
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastXLA);
  variable_list outputs;
  variable_list output_grads;
  for (size_t i = 0; const at::Tensor& output : formula(inputs)) {
    if (const at::Tensor& grad = grads[i++]; grad.defined() && output.requires_grad()) {
      outputs.push_back(output);
      output_grads.push_back(grad);
    }
  }
  const variable_list found =
      torch::autograd::grad(outputs, wanted, output_grads, /*retain_graph=*/true,
                            /*create_graph=*/true, /*allow_unused=*/true);
  for (size_t next = 0; at::Tensor& x : inputs) x = is_wanted(x) ? found[next++] : at::Tensor();
  return inputs;
}

}  // namespace instep::device
