#include "instep/device/cross_entropy.h"

#include <ATen/core/Reduction.h>
#include <ATen/ops/cross_entropy_loss_native.h>
#include <ATen/ops/rsub.h>
#include <torch/library.h>

#include "instep/device/fused.h"
#include "instep/device/storage.h"

namespace instep::device {
namespace {

// In float32, and zero for a negative label.
struct LabelLogProbability : torch::autograd::Function<LabelLogProbability> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& logits,
                            const at::Tensor& labels) {
    static const OwnOp pick("instep::label_log_probability");
    context->save_for_backward({logits, labels});
    return pick({logits, labels})[0];
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    static const OwnOp differentiate("instep::label_log_probability_backward");
    const variable_list saved = context->get_saved_variables();
    if (!c10::GradMode::is_enabled()) return {differentiate({saved[0], saved[1], grads[0]})[0], {}};
    return differentiate_by_formula(saved, grads, [](const variable_list& inputs) {
      const at::Tensor all = inputs[0].log_softmax(1, at::kFloat);
      const at::Tensor picked = all.gather(1, inputs[1].clamp_min(0).unsqueeze(1)).squeeze(1);
      return variable_list{picked.masked_fill(inputs[1].lt(0), 0)};
    });
  }
};

bool suits_label_kernel(const at::Tensor& logits, const at::Tensor& target) {
  // Below these, PyTorch's two ops are recorded sooner than the passes that they waste are run.
  constexpr int64_t kFewestLogits = 1 << 18;
  constexpr int64_t kFewestClasses = 64;
  return are_ordinary({logits, target}) && logits.dim() == 2 && logits.numel() >= kFewestLogits &&
         logits.size(1) >= kFewestClasses && target.scalar_type() == at::kLong &&
         target.sizes() == logits.sizes().slice(0, 1) && suits_tuned_kernels(logits) &&
         !part_of(logits);
}

}  // namespace

at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& target,
                         const std::optional<at::Tensor>& weight, int64_t reduction,
                         c10::SymInt ignored, double smoothing) {
  if ((weight && weight->defined()) || smoothing != 0 || !suits_label_kernel(logits, target)) {
    return at::native::cross_entropy_loss_symint(logits, target, weight, reduction,
                                                 std::move(ignored), smoothing);
  }
  static const OwnOp check("instep::cross_entropy_labels");
  const at::Tensor labels = check({target, logits.size(1), ignored.expect_int()})[0];
  // A copy costs nothing, and lets the caller overwrite the logits, as PyTorch's ops would.
  const at::Tensor copy = logits.clone(at::MemoryFormat::Contiguous);
  at::Tensor loss = at::rsub(LabelLogProbability::apply(copy, labels), 0);
  if (reduction != at::Reduction::None) loss = loss.sum();
  if (reduction == at::Reduction::Mean) loss = loss.div(labels.ge(0).sum());
  return loss.to(logits.scalar_type());
}

// parallel/activations has the kernel for autograd's key.
TORCH_LIBRARY_IMPL(aten, XLA, library) { library.impl("cross_entropy_loss", cross_entropy); }

}  // namespace instep::device
