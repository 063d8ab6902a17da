#include "instep/device/copy.h"

#include <algorithm>

#include <ATen/ExpandUtils.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <torch/library.h>

#include "instep/device/block.h"
#include "instep/device/marks.h"
#include "instep/device/registration.h"
#include "instep/device/transfer.h"
#include "instep/lower/dtype.h"

namespace instep::device {
namespace {

void record_copy(const at::Tensor& destination, const at::Tensor& source) {
  static const c10::OperatorHandle handle =
      c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", "");
  static auto* op =
      new Op(std::ranges::find(lower::lowerings(), "aten::copy_", [](const auto& entry) {
               return entry.first;
             })->second);
  torch::jit::Stack stack{destination, source, false};
  run(*op, handle, stack);
}

// The dtype to which the device rounds what is copied into it, if any.
std::optional<at::ScalarType> narrowing_for(const at::Tensor& destination) {
  const hlo::DType dtype = settings().narrowed_to;
  const bool narrows = dtype != hlo::DType::kF32 && destination.scalar_type() == at::kFloat &&
                       (part_of(destination) || !storage_of(destination).is_exact);
  return narrows ? std::optional(lower::scalar_type_of(dtype)) : std::nullopt;
}

// Values are immutable, so a copy of a whole storage is one more reference to its value.
bool share(const at::Tensor& destination, const at::Tensor& source) {
  if (!covers_storage(destination) || !covers_storage(source) ||
      !have_same_layout(destination, source) || part_of(destination) || part_of(source) ||
      narrowing_for(destination)) {
    return false;
  }
  Storage& storage = storage_of(destination);
  auto recording = storage.device().executor().record();
  const bool is_clone = !storage.content() && !storage.mark().sharding && !BlockRecorder::current();
  storage.share(storage_of(source), recording.trace());
  if (is_clone) storage.set_mark(storage_of(source).mark(), recording.trace());
  return true;
}

void copy_from_cpu(const at::Tensor& destination, at::Tensor source) {
  if (const auto dtype = narrowing_for(destination)) source = source.to(*dtype);
  if (upload(destination, source)) return;
  if (!lower::find_dtype(destination.scalar_type()) || destination.is_neg() ||
      destination.storage().nbytes() % destination.itemsize() != 0) {
    return upload_through_host(destination, source);
  }
  const at::Tensor staged = at::empty(source.sizes(), destination.options());
  upload(staged, source);
  record_copy(destination, staged);
}

at::Tensor& copy_kernel(at::Tensor& self, const at::Tensor& source, bool /*non_blocking*/) {
  copy(self, source);
  return self;
}

// PyTorch's own empty_like and _to_copy drop the strides, believing that XLA has none.
at::Tensor empty_with_strides_of(const at::Tensor& self, std::optional<at::ScalarType> dtype,
                                 std::optional<at::Layout> layout, std::optional<at::Device> device,
                                 std::optional<bool> /*pin_memory*/,
                                 std::optional<at::MemoryFormat> format) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      self.layout() == at::kStrided && layout.value_or(at::kStrided) == at::kStrided,
      "The xla device holds dense tensors only. Call to_dense() first.");
  const auto options =
      at::dtype(dtype.value_or(self.scalar_type())).device(device.value_or(self.device()));
  if (format.value_or(at::MemoryFormat::Preserve) != at::MemoryFormat::Preserve) {
    return at::empty(self.sizes(), options, format);
  }
  if (self.is_non_overlapping_and_dense())
    return at::empty_strided(self.sizes(), self.strides(), options);
  return at::empty_strided(self.sizes(), at::infer_dense_strides(self.sizes(), self.strides()),
                           options);
}

at::Tensor empty_like(const at::Tensor& self, std::optional<at::ScalarType> dtype,
                      std::optional<at::Layout> layout, std::optional<at::Device> device,
                      std::optional<bool> pin_memory, std::optional<at::MemoryFormat> format) {
  at::Tensor result = empty_with_strides_of(self, dtype, layout, device, pin_memory, format);
  mark_like(self, result);
  // So dropout's mask is no larger than the part that it masks.
  const auto part = part_of(self);
  if (part && result.device() == self.device()) part->divide_like(self, result);
  return result;
}

at::Tensor to_copy(const at::Tensor& self, std::optional<at::ScalarType> dtype,
                   std::optional<at::Layout> layout, std::optional<at::Device> device,
                   std::optional<bool> pin_memory, bool /*non_blocking*/,
                   std::optional<at::MemoryFormat> format) {
  at::Tensor result = empty_with_strides_of(self, dtype, layout, device, pin_memory, format);
  mark_like(self, result);
  copy(result, self);
  return result;
}

at::Scalar read_scalar(const at::Tensor& self) {
  TORCH_CHECK(self.numel() > 0, "_local_scalar_dense: Empty tensor not supported");
  return to_cpu(self.as_strided({}, {})).item();
}

}  // namespace

void copy(const at::Tensor& destination, const at::Tensor& source) {
  if (destination.is_meta()) return;
  TORCH_CHECK_NOT_IMPLEMENTED(!source.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (destination.sizes() != source.sizes()) {
    const auto shape = at::infer_size_dimvector(destination.sizes(), source.sizes());
    TORCH_CHECK(destination.sizes() == c10::IntArrayRef(shape), "output with shape ",
                destination.sizes(), " doesn't match the broadcast shape ",
                c10::IntArrayRef(shape));
  }
  if (destination.numel() == 0 || destination.is_same(source)) return;
  at::assert_no_internal_overlap(destination);
  if (source._is_zerotensor()) {
    destination.zero_();
  } else if (!destination.is_xla()) {
    download(destination, source);
  } else if (source.device() != destination.device()) {
    copy_from_cpu(destination, source.is_xla() ? to_cpu(source) : source);
  } else if (source.is_neg() && !destination.is_neg()) {
    copy(destination, source._neg_view().neg());  // Such as the imaginary part of a conjugate.
  } else if (!share(destination, source)) {
    record_copy(destination, source);
  }
}

void resize_output(const at::Tensor& out, const at::Tensor& result) {
  if (!at::native::resize_output_check(out, result.sizes())) return;
  out.resize_(result.sizes());
  if (result.is_non_overlapping_and_dense()) {
    out.unsafeGetTensorImpl()->set_sizes_and_strides(result.sizes(), result.strides());
  }
}

TORCH_LIBRARY_IMPL(aten, XLA, library) {
  library.impl("copy_", copy_kernel);
  library.impl("empty_like", empty_like);
  library.impl("_to_copy", to_copy);
  library.impl("_local_scalar_dense", read_scalar);
}

}  // namespace instep::device
