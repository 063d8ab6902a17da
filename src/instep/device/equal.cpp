#include <ATen/core/Tensor.h>
#include <torch/library.h>

namespace instep::device {
namespace {

// Compares on the device, so that the read is of one bool.
bool equal(const at::Tensor& a, const at::Tensor& b) {
  TORCH_CHECK(a.device() == b.device(),
              "Cannot compare two tensors on different devices. Got: ", a.device(), " and ",
              b.device());
  return a.sizes() == b.sizes() && a.eq(b).all().item<bool>();
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, library) { library.impl("equal", equal); }

}  // namespace instep::device
