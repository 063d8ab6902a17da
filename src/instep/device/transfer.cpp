#include "instep/device/transfer.h"

#include <algorithm>
#include <cstring>

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#include "instep/device/block.h"
#include "instep/device/storage.h"
#include "instep/lower/dtype.h"
#include "instep/lower/view.h"

namespace instep::device {
namespace {

// Integers up to this size stay on the host as well, to be checked there if they are indices.
constexpr int64_t kMostIndexBytes = int64_t{64} << 20U;

c10::Storage host_memory(int64_t bytes) {
  return {c10::Storage::use_byte_size_t(), bytes, c10::GetCPUAllocator()};
}

std::span<std::byte> bytes_of(const c10::Storage& memory) {
  return {static_cast<std::byte*>(memory.mutable_data()), memory.nbytes()};
}

at::Tensor view_like(const at::Tensor& model, c10::Storage memory, int64_t offset) {
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(memory), c10::DispatchKeySet(c10::DispatchKey::CPU), model.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(model.sizes(), model.strides(), offset);
  view._set_conj(model.is_conj());
  view._set_neg(model.is_neg());
  return view;
}

// The type in which a storage that was written through `tensor` holds its bytes.
hlo::Type content_for(const at::Tensor& tensor, Storage& storage) {
  const auto dtype = lower::find_dtype(tensor.scalar_type());
  if (!dtype || storage.bytes() % tensor.element_size() != 0)
    return {hlo::DType::kU8, {storage.bytes()}};
  // Keeping the type that it has keeps the programs that read it.
  const hlo::Type* old = storage.content();
  if (old && old->dtype == dtype && old->bytes() == storage.bytes()) return *old;
  if (!covers_storage(tensor)) return {*dtype, {storage.bytes() / tensor.element_size()}};
  return {*dtype, hlo::pick(tensor.sizes(), lower::memory_order(tensor.sizes(), tensor.strides()))};
}

void replace_content(const at::Tensor& tensor, const void* bytes) {
  Storage& storage = storage_of(tensor);
  runtime::Executor& executor = storage.device().executor();
  auto recording = executor.record();
  hlo::Type type = content_for(tensor, storage);
  c10::Storage host;
  const bool may_be_indices =
      (tensor.scalar_type() == at::kLong || tensor.scalar_type() == at::kInt) &&
      storage.bytes() <= kMostIndexBytes;
  if (storage.is_small() || may_be_indices) {
    host = host_memory(storage.bytes());
    std::memcpy(host.mutable_data(), bytes, host.nbytes());
  }
  if (storage.is_small()) return storage.set_host(std::move(host), std::move(type));
  storage.set_value(executor.upload(std::move(type), bytes), recording.trace(), std::move(host));
}

}  // namespace

void read(Storage& storage, int64_t offset, std::span<std::byte> destination) {
  runtime::Executor& executor = storage.device().executor();
  c10::Storage host;
  graph::ValuePtr value;
  int64_t held = 0;
  if (BlockRecorder* recorder = BlockRecorder::current()) recorder->give_up();
  {
    const auto recording = executor.record();
    host = storage.host();
    if (!host) value = storage.value();
    if (storage.content()) held = storage.content()->bytes();
  }
  TORCH_CHECK(!value || value->lineage.stand_in < 0,
              "This value follows from a weight or a block that another stage of the pipeline has, "
              "so it cannot be read here, or given to an op that runs on the CPU. Keep it on the "
              "device, as torch.where does, or give that weight's module the style "
              "\"every_stage\" in parallelize's plan.");
  const auto known =
      destination.first(std::clamp<int64_t>(held - offset, 0, std::ssize(destination)));
  std::ranges::fill(destination.subspan(known.size()), std::byte{0});
  if (known.empty()) return;
  if (value) return executor.read(value, offset, known);
  std::ranges::copy(bytes_of(host).subspan(offset, known.size()), known.begin());
}

bool is_on_host(const at::Tensor& tensor) {
  const Storage& storage = storage_of(tensor);
  const auto recording = storage.device().executor().record();
  return storage.is_on_host();
}

void adopt_type(const at::Tensor& tensor) {
  Storage& storage = storage_of(tensor);
  {
    const auto recording = storage.device().executor().record();
    const hlo::Type* content = storage.content();
    if (!content || content->dtype != hlo::DType::kU8) return;
    if (content_for(tensor, storage).dtype == hlo::DType::kU8) return;
    const bool is_uploaded =
        storage.host() || (storage.value()->outcome && storage.value()->outcome->ticket == 0);
    if (!is_uploaded) return;
  }
  const c10::Storage memory = host_memory(storage.bytes());
  read(storage, 0, bytes_of(memory));
  replace_content(tensor, memory.data());
}

bool covers_storage(const at::Tensor& tensor) {
  return tensor.is_non_overlapping_and_dense() && tensor.nbytes() == tensor.storage().nbytes();
}

bool have_same_layout(const at::Tensor& a, const at::Tensor& b) {
  if (a.dtype() != b.dtype() || a.sizes() != b.sizes() || a.is_conj() != b.is_conj() ||
      a.is_neg() != b.is_neg()) {
    return false;
  }
  for (int64_t dim = 0; dim < a.dim(); ++dim) {
    if (a.size(dim) > 1 && a.stride(dim) != b.stride(dim)) return false;
  }
  return true;
}

at::Tensor to_cpu(const at::Tensor& tensor) {
  const c10::Storage span = host_memory(static_cast<int64_t>(
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize())));
  read(storage_of(tensor), tensor.storage_offset() * tensor.element_size(), bytes_of(span));
  return view_like(tensor, span, 0);
}

void download(const at::Tensor& destination, const at::Tensor& source) {
  if (destination.is_cpu() && have_same_layout(destination, source) &&
      source.is_non_overlapping_and_dense()) {
    read(storage_of(source), source.storage_offset() * source.element_size(),
         {static_cast<std::byte*>(destination.mutable_data_ptr()), destination.nbytes()});
  } else {
    destination.copy_(to_cpu(source));
  }
}

bool upload(const at::Tensor& destination, const at::Tensor& source) {
  if (!covers_storage(destination)) {
    if (!is_on_host(destination)) return false;
    upload_through_host(destination, source);
  } else if (source.is_cpu() && have_same_layout(destination, source)) {
    replace_content(destination, source.const_data_ptr());
  } else {
    const c10::Storage memory = host_memory(static_cast<int64_t>(destination.nbytes()));
    view_like(destination, memory, 0).copy_(source);
    replace_content(destination, memory.data());
  }
  return true;
}

void upload_through_host(const at::Tensor& destination, const at::Tensor& source) {
  Storage& storage = storage_of(destination);
  const c10::Storage memory = host_memory(storage.bytes());
  read(storage, 0, bytes_of(memory));
  view_like(destination, memory, destination.storage_offset()).copy_(source);
  replace_content(destination, memory.data());
}

}  // namespace instep::device
