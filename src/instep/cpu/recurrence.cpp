#include "instep/cpu/kernel.h"
#include "instep/cpu/tuned/kernels.h"

namespace instep::cpu {
namespace {

// Both passes take the weights and two states first, and give two states first.
tuned::Recurrence layer_of(const Kernel& kernel, const Matrices& weights,
                           const at::Tensor& previous, const at::Tensor& notes) {
  return {.cell = static_cast<Cell>(kernel.call.attribute<int64_t>("cell")),
          .step_sizes = kernel.call.array("step_sizes"),
          .is_reversed = kernel.call.attribute<int64_t>("is_reversed") != 0,
          .weights = weights[0],
          .hidden = floats(kernel.outputs[0].copy_(kernel.inputs[1])),
          .memory = floats(kernel.outputs[1].copy_(kernel.inputs[2])),
          .previous = floats(previous),
          .notes = floats(notes),
          .parallel_for = kernel.call.threads()};
}

void recur(const Kernel& kernel) {
  const Matrices weights(kernel.inputs[0]);
  tuned::kernels().recur(layer_of(kernel, weights, kernel.outputs[3], kernel.outputs[4]),
                         floats(as_floats(kernel.inputs[3])), floats(as_floats(kernel.inputs[4])),
                         floats(kernel.outputs[2]));
}

void recur_backward(const Kernel& kernel) {
  const Matrices weights(kernel.inputs[0]);
  tuned::kernels().recur_backward(
      layer_of(kernel, weights, as_floats(kernel.inputs[4]), as_floats(kernel.inputs[5])),
      floats(as_floats(kernel.inputs[3])), floats(kernel.outputs[2]),
      floats(kernel.outputs.back()));
}

INSTEP_CPU_HANDLER("recur", recur);
INSTEP_CPU_HANDLER("recur_backward", recur_backward);

}  // namespace
}  // namespace instep::cpu
