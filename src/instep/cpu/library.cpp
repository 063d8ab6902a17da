#include "instep/cpu/kernel.h"
#include "instep/lower/library_call.h"

namespace instep::cpu {
namespace {

// The last output says whether the op succeeded.
void library(const Kernel& kernel) {
  const auto words = [&](std::string_view name) {
    return std::string(kernel.call.attribute<std::string_view>(name));
  };
  torch::jit::Stack stack = lower::decode_arguments(kernel.call.array("arguments"), kernel.inputs);
  try {
    lower::call_on_cpu(words("op"), words("overload"), stack);
  } catch (const std::exception&) {
    for (const at::Tensor& output : kernel.outputs) output.zero_();
    return;
  }
  for (size_t next = 0; const c10::IValue& result : stack) {
    if (result.toTensor().defined()) kernel.outputs[next++].copy_(result.toTensor());
  }
  kernel.outputs.back().fill_(true);
}

INSTEP_CPU_HANDLER("library", library);

}  // namespace
}  // namespace instep::cpu
