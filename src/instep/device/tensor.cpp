// The ops that make or re-describe a tensor without computing anything.

#include <ATen/EmptyTensor.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "instep/device/storage.h"
#include "instep/device/transfer.h"
#include "instep/lower/view.h"

namespace instep::device {
namespace {

hlo::Shape strides_for(at::IntArrayRef sizes, std::optional<at::MemoryFormat> format) {
  switch (format.value_or(at::MemoryFormat::Contiguous)) {
    case at::MemoryFormat::ChannelsLast:
      TORCH_CHECK(sizes.size() == 4, "required rank 4 tensor to use channels_last format");
      return c10::get_channels_last_strides_2d(sizes);
    case at::MemoryFormat::ChannelsLast3d:
      TORCH_CHECK(sizes.size() == 5, "required rank 5 tensor to use channels_last_3d format");
      return c10::get_channels_last_strides_3d(sizes);
    default:
      return lower::dense_strides(sizes.vec(), hlo::dim_range(0, std::ssize(sizes)));
  }
}

at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                         std::optional<at::ScalarType> dtype, std::optional<at::Layout> /*layout*/,
                         std::optional<at::Device> device, std::optional<bool> /*pin_memory*/) {
  at::detail::check_size_nonnegative(sizes);
  return make_tensor(device ? Device::at(device->index()) : Device::current(),
                     c10::dtype_or_default(dtype), sizes, strides);
}

at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> dtype,
                 std::optional<at::Layout> layout, std::optional<at::Device> device,
                 std::optional<bool> pin_memory, std::optional<at::MemoryFormat> format) {
  return empty_strided(sizes, strides_for(sizes, format), dtype, layout, device, pin_memory);
}

void place(const at::Tensor& self, const at::Storage& storage, int64_t offset,
           at::IntArrayRef sizes, at::IntArrayRef strides) {
  at::detail::check_size_nonnegative(sizes);
  grow(*storage.unsafeGetStorageImpl(), static_cast<int64_t>(at::detail::computeStorageNbytes(
                                            sizes, strides, self.itemsize(), offset)));
  self.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  self.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
}

const at::Tensor& resize_tensor(const at::Tensor& self, at::IntArrayRef sizes,
                                std::optional<at::MemoryFormat> format) {
  if (self.sizes() != sizes || format) {
    place(self, self.storage(), self.storage_offset(), sizes, strides_for(sizes, format));
  }
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): the op's signature.
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): the op's signature.
at::Tensor& set_strided(at::Tensor& self, at::Storage storage, int64_t offset,
                        at::IntArrayRef sizes, at::IntArrayRef strides) {
  TORCH_CHECK(storage.device() == self.device(),
              "Attempted to set the storage of a tensor on device \"", self.device(),
              "\" to a storage on different device \"", storage.device(), "\".");
  TORCH_CHECK(offset >= 0, "Tensor: invalid storage offset ", offset);
  place(self, storage, offset, sizes, strides.empty() ? strides_for(sizes, {}) : strides.vec());
  adopt_type(self);
  return self;
}

at::Tensor& set_storage(at::Tensor& self, at::Storage storage) {
  const auto count = static_cast<int64_t>(storage.nbytes() / self.itemsize());
  return set_strided(self, std::move(storage), 0, {count}, {});
}

at::Tensor& set_tensor(at::Tensor& self, const at::Tensor& source) {
  if (self.is_same(source)) return self;
  TORCH_CHECK(self.dtype() == source.dtype(), "Could not set tensor of type ", source.dtype(),
              " to a tensor of type ", self.dtype());
  return set_strided(self, source.storage(), source.storage_offset(), source.sizes(),
                     source.strides());
}

at::Tensor& set_empty(at::Tensor& self) {
  return set_tensor(self, make_tensor(storage_of(self).device(), self.scalar_type(), {0}, {1}));
}

// With this, module.to("xla") changes each parameter in place, so tied weights stay tied.
bool can_take_data_of(const at::Tensor& self, const at::Tensor& other) {
  const auto is_plain = [](const at::Tensor& x) {
    return (x.is_cpu() || x.is_xla()) && x.layout() == at::kStrided && !x.is_quantized() &&
           !x.key_set().has(c10::DispatchKey::Python);
  };
  return (is_plain(self) && is_plain(other)) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(other.key_set());
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, XLA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("resize_", resize_tensor);
  library.impl("set_", set_empty);
  library.impl("set_.source_Storage", set_storage);
  library.impl("set_.source_Storage_storage_offset", set_strided);
  library.impl("set_.source_Tensor", set_tensor);
  library.impl("record_stream", [](at::Tensor& /*self*/, at::Stream /*the_only_one*/) {});
  library.impl("is_set_to", at::native::is_set_to);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("unfold", at::native::unfold);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("view_as_complex", at::native::view_as_complex);
  library.impl("_has_compatible_shallow_copy_type", can_take_data_of);
}

TORCH_LIBRARY_IMPL(aten, AutogradXLA, library) {
  library.impl("_has_compatible_shallow_copy_type", can_take_data_of);
}

}  // namespace instep::device
