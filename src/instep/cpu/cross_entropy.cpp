#include "instep/cpu/kernel.h"
#include "instep/cpu/staging.h"
#include "instep/cpu/tuned/kernels.h"

namespace instep::cpu {
namespace {

// The backward pass has a third input, and gives the logits' gradient.
template <bool kIsBackward>
void pick_labels(const Kernel& kernel) {
  const at::Tensor logits = as_rows(kernel.inputs[0]);
  const auto labels = kernel.inputs[1].accessor<int64_t, 1>();
  const at::Tensor& out = kernel.outputs[0];
  const int64_t width = logits.size(1);
  kernel.call.parallel_for(logits.size(0), row_grain(logits), [&](int64_t begin, int64_t end) {
    const Stage x(elements_of(logits), width);
    const Stage x_grad(elements_of(out), width);
    for (int64_t i = begin; i < end; ++i) {
      const auto pick = [&](float grad, float* grads) {
        return tuned::kernels().label_log_probability(x.read(i * width, width), width, labels[i],
                                                      grad, grads);
      };
      if constexpr (!kIsBackward) {
        floats(out)[i] = labels[i] < 0 ? 0 : pick(0, nullptr);
      } else {
        x_grad.write(i * width, width,
                     [&](float* grads) { pick(kernel.inputs[2].accessor<float, 1>()[i], grads); });
      }
    }
  });
}

constexpr auto label_log_probability = pick_labels<false>;
constexpr auto label_log_probability_backward = pick_labels<true>;

INSTEP_CPU_HANDLER("label_log_probability", label_log_probability);
INSTEP_CPU_HANDLER("label_log_probability_backward", label_log_probability_backward);

}  // namespace
}  // namespace instep::cpu
