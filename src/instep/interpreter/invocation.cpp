#include "instep/interpreter/invocation.h"

#include <unordered_map>

#include <ATen/EmptyTensor.h>

namespace instep::interpreter {
namespace {

// Filled while the library loads, and only read afterwards.
auto& handlers() {
  static auto* declared = new std::unordered_map<std::string_view, Handler>;
  return *declared;
}

}  // namespace

void declare_handler(std::string_view target, Handler handler) { handlers()[target] = handler; }

Handler handler_for(std::string_view target) { return handlers().at(target); }

at::Tensor borrow(void* data, c10::ScalarType dtype, at::IntArrayRef sizes,
                  at::IntArrayRef strides) {
  const size_t item = c10::elementSize(dtype);
  const size_t bytes = strides.empty() ? c10::multiply_integers(sizes) * item
                                       : at::detail::computeStorageNbytes(sizes, strides, item);
  at::Tensor x = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage({}, bytes, at::DataPtr(data, at::kCPU)),
      c10::DispatchKeySet(c10::DispatchKey::CPU), c10::scalarTypeToTypeMeta(dtype));
  c10::TensorImpl& impl = *x.unsafeGetTensorImpl();
  strides.empty() ? impl.set_sizes_contiguous(sizes) : impl.set_sizes_and_strides(sizes, strides);
  return x;
}

}  // namespace instep::interpreter
