// XLA would keep erf's values from the forward pass for the backward one, and make two passes of
// each.

#include "instep/cpu/kernel.h"
#include "instep/cpu/staging.h"
#include "instep/cpu/tuned/kernels.h"

namespace instep::cpu {
namespace {

// The backward pass has the gradient first.
template <bool kIsBackward>
void apply_gelu(const Kernel& kernel) {
  constexpr int64_t kStretch = 2048;
  const at::Tensor first = kernel.inputs.front().contiguous();
  const at::Tensor last = kernel.inputs.back().contiguous();
  kernel.call.parallel_for(last.numel(), kElementsForAThread, [&](int64_t begin, int64_t end) {
    const Stage grad(elements_of(first), kStretch);
    const Stage x(elements_of(last), kStretch);
    const Stage out(elements_of(kernel.outputs[0]), kStretch);
    for (int64_t i = begin; i < end; i += kStretch) {
      const int64_t count = std::min(kStretch, end - i);
      out.write(i, count, [&](float* y) {
        if (!kIsBackward) return tuned::kernels().gelu(x.read(i, count), y, count);
        tuned::kernels().gelu_backward(grad.read(i, count), x.read(i, count), y, count);
      });
    }
  });
}

constexpr auto gelu = apply_gelu<false>;
constexpr auto gelu_backward = apply_gelu<true>;

INSTEP_CPU_HANDLER("gelu", gelu);
INSTEP_CPU_HANDLER("gelu_backward", gelu_backward);

}  // namespace
}  // namespace instep::cpu
