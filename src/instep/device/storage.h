#pragma once

#include <ATen/core/Tensor.h>

#include "instep/device/device.h"

namespace instep::device {

// What lies behind an `xla` tensor's storage: a graph value, a small copy on the host, both, or
// neither if it was never written. Tensors are ordinary strided views of it. The device's recording
// lock guards it.
class Storage {
 public:
  Storage(Device& device, int64_t bytes) : device_(&device), bytes_(bytes) {}

  Device& device() const { return *device_; }
  int64_t bytes() const { return bytes_; }
  bool is_small() const { return bytes_ <= settings().host_bytes; }
  // Whether it can be read without asking the device.
  bool is_on_host() const { return host_ || (!value_ && is_small()); }

  // The type of the array that it holds, or null. That array may be shorter than the storage.
  const hlo::Type* content() const;
  // Null if it was never written. Uploads the host's copy if need be.
  const graph::ValuePtr& value();
  const c10::Storage& host() const { return host_; }

  void set_value(graph::ValuePtr value, graph::Trace& trace);
  void set_host(c10::Storage host, hlo::Type type);
  // Takes the content of a storage that is not larger.
  void share(const Storage& source, graph::Trace& trace);

 private:
  Device* device_;
  int64_t bytes_;
  graph::ValuePtr value_;
  // Never written to once it is set, so readers and other storages may share it.
  c10::Storage host_;
  hlo::Type host_type_;
};

Storage& storage_of(const c10::StorageImpl& storage);
inline Storage& storage_of(const at::Tensor& tensor) {
  return storage_of(*tensor.storage().unsafeGetStorageImpl());
}

// Allocates on the current device.
c10::Allocator* allocator();
at::Tensor make_tensor(Device& device, c10::ScalarType dtype, c10::IntArrayRef sizes,
                       c10::IntArrayRef strides);
// Keeps the content.
void grow(c10::StorageImpl& storage, int64_t bytes);

}  // namespace instep::device
