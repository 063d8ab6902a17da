// On this device alone, PyTorch adds a linear layer's bias in an op of its own, which costs a pass
// over the result. This makes it one product, as on the CPU.

#include <ATen/ops/addmm.h>
#include <ATen/ops/linear_native.h>
#include <torch/library.h>

namespace instep::device {
namespace {

at::Tensor linear(const at::Tensor& x, const at::Tensor& weight,
                  const std::optional<at::Tensor>& bias) {
  if (!bias || !bias->defined() || bias->dim() != 1 || weight.dim() != 2 || x.dim() < 3 ||
      x.sym_numel() == 0 || !x.is_contiguous()) {
    return at::native::linear(x, weight, bias);
  }
  c10::SymDimVector shape(x.sym_sizes());
  shape.back() = weight.sym_size(0);
  return at::addmm(*bias, x.flatten(0, -2), weight.t()).view_symint(shape);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradXLA, library) { library.impl("linear", linear); }

TORCH_LIBRARY_IMPL(aten, XLA, library) { library.impl("linear", linear); }

}  // namespace instep::device
