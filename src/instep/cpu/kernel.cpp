#include "instep/cpu/kernel.h"

#include <ATen/ops/full.h>

#include "instep/hlo/kernel_view.h"
#include "instep/lower/dtype.h"

namespace instep::cpu {

using interpreter::borrow;

namespace {

at::Tensor tensor_of(const Buffer& buffer) {
  return borrow(buffer.data, lower::scalar_type_of(buffer.dtype),
                at::IntArrayRef(buffer.shape.data(), buffer.shape.size()));
}

}  // namespace

Kernel::Kernel(const Invocation& invocation) : call(invocation) {
  size_t next_operand = 0;
  for (auto views = call.array(hlo::KernelView::kAttribute); !views.empty();) {
    at::Tensor& input = inputs.emplace_back();
    const std::optional view = hlo::KernelView::take(views);
    if (!view) continue;
    const Buffer& buffer = call.operand(next_operand++);
    const c10::ScalarType dtype = lower::scalar_type_of(buffer.dtype);
    const at::IntArrayRef strides(view->strides.data(), view->strides.size());
    input = view->offset == hlo::KernelView::kPermutedBuffer
                ? tensor_of(buffer).permute(strides)
                : borrow(static_cast<char*>(buffer.data) + view->offset * c10::elementSize(dtype),
                         dtype, at::IntArrayRef(view->sizes.data(), view->sizes.size()), strides);
  }
  // Where in memory each dimension of a result is.
  const at::IntArrayRef places = list("places");
  for (size_t i = 0; i < call.result_count(); ++i) {
    at::Tensor& output = outputs.emplace_back(tensor_of(call.result(i)));
    if (!places.empty() && output.dim() == std::ssize(places)) output = output.permute(places);
  }
}

bool suits_tuned_kernels(const at::Tensor& x) {
  return lower::has_tuned_kernels_for(x.scalar_type());
}

Format format_of(const at::Tensor& x) {
  const std::optional format = hlo::float_format(lower::dtype_of(x.scalar_type()));
  TORCH_INTERNAL_ASSERT(format.has_value());
  return *format;
}

at::Tensor as_floats(const at::Tensor& x) {
  if (!x.defined()) return x;
  return (x.scalar_type() == at::kFloat ? x : x.to(at::kFloat)).contiguous();
}

tuned::Table offsets_along(const at::Tensor& x, int64_t dim) {
  return tuned::offsets_of({x.size(dim), x.stride(dim)});
}

at::Tensor or_filled(const at::Tensor& parameter, int64_t size, float value) {
  return parameter.defined() ? parameter.contiguous() : at::full({size}, value, at::kFloat);
}

at::Tensor as_rows(const at::Tensor& x) {
  if (!x.is_contiguous()) return x.contiguous().view({-1, x.size(-1)});
  return borrow(x.data_ptr(), x.scalar_type(), {x.numel() / x.size(-1), x.size(-1)});
}

int64_t row_grain(const at::Tensor& rows) { return kElementsForAThread / rows.size(1) + 1; }

}  // namespace instep::cpu
