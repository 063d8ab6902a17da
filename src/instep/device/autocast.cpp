// torch.autocast("xla") treats each op as torch.autocast("cpu") does, so the two give the same
// numbers.

#include "instep/device/autocast.h"

#include <set>

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "instep/device/ivalues.h"

// From ATen/autocast_mode.h, which includes every op's header.
namespace at::autocast {
TORCH_API at::ScalarType get_autocast_dtype(at::DeviceType device_type);
}

namespace instep::device {
namespace {

enum class Policy : uint8_t { kNarrow, kFloat32, kWidest };

bool is_cast(const at::Tensor& x) {
  return x.is_xla() && x.is_floating_point() && x.scalar_type() != at::kDouble;
}

template <Policy kPolicy>
void cast_and_call(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastXLA);
  const auto arguments = std::span(*stack).last(op.schema().arguments().size());
  at::ScalarType dtype =
      kPolicy == Policy::kFloat32 ? at::kFloat : at::autocast::get_autocast_dtype(at::kXLA);
  if constexpr (kPolicy == Policy::kWidest) {
    for_each_tensor(arguments, [&](const at::Tensor& x) {
      if (is_cast(x)) dtype = c10::promoteTypes(dtype, x.scalar_type());
    });
  }
  for (c10::IValue& argument : arguments) {
    argument =
        map_tensors(argument, [&](const at::Tensor& x) { return is_cast(x) ? x.to(dtype) : x; });
  }
  op.callBoxed(stack);
}

torch::CppFunction kernel_for(std::string_view name) {
  static const std::set<std::string_view> kNarrow{"_addmm_activation",
                                                  "_convolution",
                                                  "_native_multi_head_attention",
                                                  "addbmm",
                                                  "addmm",
                                                  "baddbmm",
                                                  "bmm",
                                                  "conv1d",
                                                  "conv2d",
                                                  "conv3d",
                                                  "conv_tbc",
                                                  "conv_transpose1d",
                                                  "conv_transpose2d",
                                                  "conv_transpose3d",
                                                  "linalg_vecdot",
                                                  "linear",
                                                  "matmul",
                                                  "mkldnn_rnn_layer",
                                                  "mm",
                                                  "prelu",
                                                  "scaled_dot_product_attention"};
  if (kNarrow.contains(name))
    return torch::CppFunction::makeFromBoxedFunction<&cast_and_call<Policy::kNarrow>>();
  if (name == "cat" || name == "stack" || name == "index_copy") {
    return torch::CppFunction::makeFromBoxedFunction<&cast_and_call<Policy::kWidest>>();
  }
  return torch::CppFunction::makeFromBoxedFunction<&cast_and_call<Policy::kFloat32>>();
}

}  // namespace

void autocast_as_torch_xla() {
  [[maybe_unused]] static const torch::Library* const registered = [] {
    auto* library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::AutocastXLA,
                                       __FILE__, __LINE__);
    for (const char* op : {"batch_norm", "softmax.int", "log_softmax.int", "pow.Scalar",
                           "pow.Tensor_Scalar", "pow.Tensor_Tensor"}) {
      library->impl(op,
                    torch::CppFunction::makeFromBoxedFunction<&cast_and_call<Policy::kFloat32>>());
    }
    return library;
  }();
}

TORCH_LIBRARY_IMPL(_, AutocastXLA, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, AutocastXLA, library) {
  constexpr std::string_view kNamespace = "aten::";
  for (const c10::OperatorName& op :
       c10::Dispatcher::singleton().getAllOpNamesForDispatchKey(c10::DispatchKey::AutocastCPU)) {
    if (!op.name.starts_with(kNamespace)) continue;
    library.impl(c10::toString(op).c_str(),
                 kernel_for(std::string_view(op.name).substr(kNamespace.size())));
  }
}

}  // namespace instep::device
