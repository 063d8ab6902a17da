#include "instep/device/storage.h"

#include <utility>

#include <ATen/EmptyTensor.h>
#include <torch/csrc/autograd/graph_task.h>

#include "instep/device/block.h"
#include "instep/graph/marks.h"

namespace instep::device {
namespace {

uint64_t tick() {
  static std::atomic<uint64_t> ticks = 0;
  return ticks.fetch_add(1, std::memory_order_relaxed) + 1;
}

void delete_storage(void* storage) { static_cast<Storage*>(storage)->release(); }

// PyTorch and safetensors tell storages apart, and find overlaps, by address. These addresses are
// distinct, and lie where nothing can be mapped.
void* fresh_address(int64_t bytes) {
  constexpr uint64_t kBase = uint64_t{1} << 62U;
  static std::atomic<uint64_t> taken = 0;
  const uint64_t offset = taken.fetch_add((bytes + 127) / 64 * 64, std::memory_order_relaxed);
  return reinterpret_cast<void*>(kBase + offset % kBase);  // NOLINT(performance-no-int-to-ptr)
}

c10::DataPtr allocate_on(Device& device, int64_t bytes) {
  return {fresh_address(bytes), Storage::make(device, bytes), delete_storage, device.id()};
}

class Allocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    return allocate_on(Device::current(), static_cast<int64_t>(bytes));
  }

  void copy_data(void* /*destination*/, const void* /*source*/, size_t /*bytes*/) const override {
    TORCH_CHECK(false, "The memory of an xla tensor has no address to copy from.");
  }
};

[[maybe_unused]] const bool registered =
    (c10::SetAllocator(c10::DeviceType::XLA, allocator()), true);

}  // namespace

Storage* Storage::make(Device& device, int64_t bytes) {
  auto owner = std::make_shared<Storage>(device, bytes);
  Storage* storage = owner.get();
  storage->self_ = std::move(owner);
  return storage;
}

void Storage::release() { const std::shared_ptr<Storage> last = std::move(self_); }

Storage::Storage(Device& device, int64_t bytes)
    : device_(&device),
      bytes_(bytes),
      backward_pass_(torch::autograd::get_current_graph_task_id()) {}

bool Storage::is_of_this_backward() const {
  return backward_pass_ >= 0 && backward_pass_ == torch::autograd::get_current_graph_task_id();
}

const hlo::Type* Storage::content() const {
  if (value_) return &value_->type;
  return host_ ? &host_type_ : nullptr;
}

const graph::ValuePtr& Storage::value() {
  if (!value_ && host_) {
    value_ = device_->executor().upload(host_type_, host_.data());
    if (is_replicated) value_->lineage = graph::kCommonLineage;
    if (mark_.sharding)
      device_->executor().engine().divide(*value_->outcome, mark_.type, mark_.sharding);
  }
  return value_;
}

bool Storage::keeps_mark(const hlo::Type& type) {
  if (mark_.sharding && (type.dtype != mark_.type.dtype || type.bytes() != mark_.type.bytes()))
    mark_ = {};
  return mark_.sharding != nullptr;
}

void Storage::apply_mark(graph::ValuePtr& value, graph::Trace& trace, Line line) {
  if (!value || !keeps_mark(value->type)) return;
  graph::Outcome* const outcome = value->outcome.get();
  const bool is_own_upload =
      outcome && !outcome->sharding && !outcome->failed && value.use_count() == 1;
  if (is_own_upload)
    device_->executor().engine().divide(*outcome, value->type = mark_.type, mark_.sharding);
  const hlo::Sharding* own = outcome ? outcome->sharding : value->mark;
  if (own == mark_.sharding && value->type == mark_.type) return;
  if (BlockRecorder* recorder = BlockRecorder::current()) recorder->give_up();
  value = graph::marked(trace, value, mark_.type, mark_.sharding, line);
}

void Storage::set_mark(Mark mark, graph::Trace& trace, Line line) {
  if (mark.sharding == mark_.sharding && mark.type == mark_.type) return;
  if (mark.sharding && value_) graph::require_markable(*value_);
  mark_ = std::move(mark);
  if (!mark_.sharding) return;
  has_marks = true;
  if (!host_) {
    apply_mark(value_, trace, line);
  } else if (keeps_mark(host_type_)) {
    host_type_ = mark_.type;
    value_ = nullptr;
  }
}

void Storage::set_value(graph::ValuePtr value, graph::Trace& trace, c10::Storage indices) {
  if (mark_.sharding) apply_mark(value, trace);
  if (value_ && value) trace.overwrite(value_, value);
  value_ = std::move(value);
  if (value_ && is_replicated) value_->lineage = graph::kCommonLineage;
  host_ = {};
  indices_ = std::move(indices);
  written_ = tick();
}

void Storage::set_host(c10::Storage host, hlo::Type type) {
  value_ = nullptr;
  host_ = std::move(host);
  host_type_ = keeps_mark(type) ? mark_.type : std::move(type);
  indices_ = {};
  written_ = tick();
}

void Storage::share(Storage& source, graph::Trace& trace) {
  if (&source == this) return;
  // A block would take a second upload of the same data for a constant.
  if (source.host_ && !BlockRecorder::current()) return set_host(source.host_, source.host_type_);
  set_value(source.value(), trace, source.uploaded());
}

void Storage::set_part(std::shared_ptr<const Part> part) {
  auto recording = device_->executor().record();
  set_value(nullptr, recording.trace());
  part_ = std::move(part);
}

void Storage::join() {
  const at::Tensor whole = part_->joined();
  auto recording = device_->executor().record();
  share(storage_of(whole), recording.trace());
  part_ = nullptr;
}

Storage& storage_of(const c10::StorageImpl& storage) {
  auto* state = storage.data_ptr().cast_context<Storage>(delete_storage);
  TORCH_CHECK(state, "This storage does not belong to Instep's xla device.");
  if (state->part()) state->join();
  return *state;
}

Storage& storage_of(const at::Tensor& tensor) {
  Storage& storage = storage_of(*tensor.storage().unsafeGetStorageImpl());
  if (!storage.was_shrunk) return storage;
  const size_t needed = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  TORCH_CHECK(std::cmp_less_equal(needed, storage.bytes()), "A tensor of shape ", tensor.sizes(),
              " needs ", needed, " bytes, but its storage was resized to ", storage.bytes(),
              ". FSDP frees a module's whole weights after its call: use them only inside it.");
  return storage;
}

std::shared_ptr<const Part> part_of(const at::Tensor& tensor) {
  if (!Part::is_in_use || !tensor.is_xla()) return nullptr;
  // A tensor that is traced or wrapped may have no storage, or one that refuses to be looked at.
  c10::StorageImpl* storage = tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  if (!storage) return nullptr;
  const auto* state = storage->_mutable_data_ptr_no_checks().cast_context<Storage>(delete_storage);
  return state ? state->part() : nullptr;
}

void join(const at::Tensor& tensor) {
  if (part_of(tensor)) storage_of(tensor);
}

uint64_t last_write(const at::Tensor& tensor) {
  const Storage& storage = storage_of(tensor);
  const auto recording = storage.device().executor().record();
  return storage.written();
}

c10::Allocator* allocator() {
  static auto* instance = new Allocator;
  return instance;
}

c10::Storage make_storage(Device& device, int64_t bytes) {
  return {c10::Storage::use_byte_size_t(), static_cast<size_t>(bytes), allocate_on(device, bytes),
          allocator(),
          /*resizable=*/true};
}

at::Tensor make_tensor(c10::Storage storage, c10::ScalarType dtype, c10::IntArrayRef sizes,
                       c10::IntArrayRef strides, int64_t offset) {
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::XLA),
      c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

at::Tensor make_tensor(Device& device, c10::ScalarType dtype, c10::IntArrayRef sizes,
                       c10::IntArrayRef strides) {
  const size_t bytes = at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(dtype));
  return make_tensor(make_storage(device, static_cast<int64_t>(bytes)), dtype, sizes, strides, 0);
}

void grow(c10::StorageImpl& storage, int64_t bytes) {
  Storage& old = storage_of(storage);
  if (bytes <= old.bytes()) return;
  c10::DataPtr larger = allocate_on(old.device(), bytes);
  auto recording = old.device().executor().record();
  Storage& fresh = *larger.cast_context<Storage>(delete_storage);
  fresh.share(old, recording.trace());
  fresh.was_shrunk = old.was_shrunk;
  storage.set_data_ptr_noswap(std::move(larger));
  storage.set_nbytes(bytes);
}

void resize(const c10::Storage& storage, int64_t bytes) {
  TORCH_CHECK_VALUE(bytes >= 0, "A storage cannot be resized to ", bytes, " bytes.");
  c10::StorageImpl& state = *storage.unsafeGetStorageImpl();
  Storage& old = storage_of(state);
  if (bytes >= old.bytes()) return grow(state, bytes);
  const at::Tensor kept = make_tensor(old.device(), at::kByte, {bytes}, {1});
  kept.copy_(make_tensor(storage, at::kByte, {bytes}, {1}, 0));
  storage_of(kept).was_shrunk = true;
  const auto recording = old.device().executor().record();
  state.set_data_ptr_noswap(kept.storage().set_data_ptr({}));
  state.set_nbytes(bytes);
}

}  // namespace instep::device
