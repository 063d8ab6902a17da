#pragma once

#include <ATen/core/Tensor.h>

#include "instep/device/device.h"
#include "instep/device/part.h"

namespace instep::device {

// What lies behind an `xla` tensor's storage: a graph value, a small copy on the host, both, or
// neither if it was never written or holds a `Part`. Tensors are ordinary strided views of it. The
// device's recording lock guards it.
class Storage {
 public:
  // Under SPMD, how its content is divided, whatever is written to it.
  struct Mark {
    hlo::Type type;
    // Null if there is none.
    const hlo::Sharding* sharding = nullptr;
  };

  // Until there is one, nothing looks for them.
  static inline std::atomic<bool> has_marks = false;

  // Lives until `release`.
  static Storage* make(Device& device, int64_t bytes);
  void release();
  std::weak_ptr<Storage> weak() const { return self_; }

  Storage(Device& device, int64_t bytes);

  Device& device() const { return *device_; }
  int64_t bytes() const { return bytes_; }
  bool is_small() const { return bytes_ <= settings().host_bytes; }
  // Whether it can be read without asking the device.
  bool is_on_host() const { return host_ || (!value_ && is_small()); }
  bool is_uploaded() const { return host_ && value_; }
  // Whether the backward pass that is running made it.
  bool is_of_this_backward() const;
  // Goes up at each write, and is never that of another storage's.
  uint64_t written() const { return written_; }

  // The type of the array that it holds, or null. That array may be shorter than the storage.
  const hlo::Type* content() const;
  // Null if it was never written. Uploads the host's copy if need be.
  const graph::ValuePtr& value();
  const c10::Storage& host() const { return host_; }
  // Its content on the host, if that is small or may be indices.
  const c10::Storage& uploaded() const { return host_ ? host_ : indices_; }

  // `indices`, if there are any, hold the same as `value`.
  void set_value(graph::ValuePtr value, graph::Trace& trace, c10::Storage indices = {});
  void set_host(c10::Storage host, hlo::Type type);
  // Takes the content of a storage that is not larger.
  void share(Storage& source, graph::Trace& trace);

  const Mark& mark() const { return mark_; }
  void set_mark(Mark mark, graph::Trace& trace, Line line = nullptr);

  const std::shared_ptr<const Part>& part() const { return part_; }
  // These two take the lock themselves.
  void set_part(std::shared_ptr<const Part> part);
  void join();

  // Set for weights that all data replicas hold alike. Random ops that fill it then draw alike,
  // and what is loaded into it is not taken for local data.
  std::atomic<bool> is_replicated = false;
  // Set for counts, which Settings::narrowed_to would stop at 256.
  std::atomic<bool> is_exact = false;
  // Then tensors may view more than it holds.
  bool was_shrunk = false;

 private:
  // Drops the mark if content of this type cannot have it. Returns whether there still is one.
  bool keeps_mark(const hlo::Type& type);
  void apply_mark(graph::ValuePtr& value, graph::Trace& trace, Line line = nullptr);

  std::shared_ptr<Storage> self_;
  Device* device_;
  int64_t bytes_;
  int backward_pass_;
  uint64_t written_ = 0;
  graph::ValuePtr value_;
  // Never written to once it is set, so readers and other storages may share it.
  c10::Storage host_;
  hlo::Type host_type_;
  c10::Storage indices_;
  std::shared_ptr<const Part> part_;
  Mark mark_;
};

// If it holds a part, these join it, which cannot be done under the recording lock.
Storage& storage_of(const c10::StorageImpl& storage);
Storage& storage_of(const at::Tensor& tensor);

// For any tensor, on any device. Null unless its storage holds a part.
std::shared_ptr<const Part> part_of(const at::Tensor& tensor);
void join(const at::Tensor& tensor);

// Changes at each write to its storage. Unlike its version, it does so for writes through `.data`.
uint64_t last_write(const at::Tensor& tensor);

// Allocates on the current device.
c10::Allocator* allocator();
c10::Storage make_storage(Device& device, int64_t bytes);
at::Tensor make_tensor(c10::Storage storage, c10::ScalarType dtype, c10::IntArrayRef sizes,
                       c10::IntArrayRef strides, int64_t offset);
at::Tensor make_tensor(Device& device, c10::ScalarType dtype, c10::IntArrayRef sizes,
                       c10::IntArrayRef strides);
// Keeps the content.
void grow(c10::StorageImpl& storage, int64_t bytes);
// Keeps as much of the content as fits. FSDP frees a gathered weight in this way.
void resize(const c10::Storage& storage, int64_t bytes);

}  // namespace instep::device
