#pragma once

#include <span>

#include <ATen/core/Tensor.h>

namespace instep::device {

class Storage;

// Copies bytes [offset, offset + size) of a storage. It ends the step if it must.
void read(Storage& storage, int64_t offset, std::span<std::byte> destination);

// A copy on the CPU, with the same strides. It ends the step if it must.
at::Tensor to_cpu(const at::Tensor& tensor);

// Both broadcast and convert, as copy_ does.
void download(const at::Tensor& destination, const at::Tensor& source);
// Returns false, having done nothing, if `destination` is part of a storage whose rest is on the
// device alone. Such a copy is better recorded.
bool upload(const at::Tensor& destination, const at::Tensor& source);
// Any upload, at the cost of reading the whole storage.
void upload_through_host(const at::Tensor& destination, const at::Tensor& source);

// A storage that was loaded from a file holds bytes. This gives them the type of the tensor that
// shows them, which each program that reads them would otherwise do.
void adopt_type(const at::Tensor& tensor);

// Whether it can be read without asking the device.
bool is_on_host(const at::Tensor& tensor);
// Whether it shows each element of its storage once.
bool covers_storage(const at::Tensor& tensor);
// Whether two tensors put the same values at the same distances from their starts.
bool have_same_layout(const at::Tensor& a, const at::Tensor& b);

}  // namespace instep::device
