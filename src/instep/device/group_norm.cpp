// PyTorch's group_norm keeps an image's channels last only on the CPU.

#include <ATen/ops/group_norm_native.h>
#include <torch/library.h>

namespace instep::device {
namespace {

at::Tensor group_norm(const at::Tensor& x, int64_t groups, const std::optional<at::Tensor>& weight,
                      const std::optional<at::Tensor>& bias, double epsilon, bool uses_cudnn) {
  return at::native::group_norm(x, groups, weight, bias, epsilon, uses_cudnn)
      .contiguous(x.suggest_memory_format());
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradXLA, library) { library.impl("group_norm", group_norm); }

TORCH_LIBRARY_IMPL(aten, XLA, library) { library.impl("group_norm", group_norm); }

}  // namespace instep::device
