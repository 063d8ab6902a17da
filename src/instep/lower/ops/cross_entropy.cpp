// The parts of device/cross_entropy.cpp. They exist only as kernels: elsewhere, cross entropy is
// PyTorch's own log_softmax and nll_loss.

#include <torch/library.h>

#include "instep/lower/arrays.h"
#include "instep/lower/kernel.h"

namespace instep::lower {
namespace {

// Those that are ignored become -1.
Value checked_labels(Value target, int64_t classes, int64_t ignored) {
  check_labels(target, classes, ignored);
  context().keep_on_device();
  return select(equal(target, integer_constant(context(), DType::kI64, ignored)), -1, target);
}

void require_rows(Value logits, Value labels) {
  require(logits.rank() == 2 && labels.type() == Type{DType::kI64, {logits.size(0)}} &&
              suits_tuned_kernel({logits}),
          "unsuitable operands");
}

Value label_log_probability(Value logits, Value labels) {
  require_rows(logits, labels);
  return call_cpu_kernel("label_log_probability", "r.,r->r", {logits, labels},
                         {{DType::kF32, labels.shape()}})[0];
}

Value label_log_probability_backward(Value logits, Value labels, Value grad) {
  require_rows(logits, labels);
  require(grad.type() == Type{DType::kF32, labels.shape()}, "the gradient does not match");
  return call_cpu_kernel("label_log_probability_backward", "r.,r,r->r.", {logits, labels, grad},
                         {logits.type()})[0];
}

INSTEP_LOWER("instep::cross_entropy_labels", checked_labels);
INSTEP_LOWER("instep::label_log_probability", label_log_probability);
INSTEP_LOWER("instep::label_log_probability_backward", label_log_probability_backward);

}  // namespace

TORCH_LIBRARY_FRAGMENT(instep, library) {
  library.def("cross_entropy_labels(Tensor target, int classes, int ignored) -> Tensor");
  library.def("label_log_probability(Tensor logits, Tensor labels) -> Tensor");
  library.def(
      "label_log_probability_backward(Tensor logits, Tensor labels, Tensor grad) -> Tensor");
}

}  // namespace instep::lower
