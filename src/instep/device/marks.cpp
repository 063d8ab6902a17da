#include "instep/device/marks.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_complex.h>
#include <ATen/ops/view_as_real.h>

#include "instep/advice/advisor.h"
#include "instep/device/block.h"
#include "instep/device/fused.h"
#include "instep/device/transfer.h"
#include "instep/graph/marks.h"
#include "instep/lower/dtype.h"
#include "instep/lower/view.h"

namespace instep::device {
namespace {

using hlo::Sharding;

// Its storage's array has its very shape. It is zeros if `x` was never written.
at::Tensor contiguous_copy(const at::Tensor& x) {
  static const OwnOp reshaped("instep::in_own_shape");
  return reshaped({x})[0];
}

// It may be launched or pending. Null if the storage was never written.
graph::ValuePtr value_of(const at::Tensor& x) {
  Storage& storage = storage_of(x);
  const auto recording = storage.device().executor().record();
  return storage.value();
}

// A tensor as its storage holds it.
struct Laid {
  explicit Laid(const at::Tensor& given)
      : tensor(given.is_complex() ? at::view_as_real(given.resolve_conj()) : given),
        order(lower::memory_order(tensor.sizes(), tensor.strides())),
        type{lower::dtype_of(tensor.scalar_type()), hlo::pick(tensor.sizes(), order)},
        storage(storage_of(tensor)) {}

  bool is_its_storage() const { return covers_storage(tensor) && !tensor.is_neg(); }

  // Whether the storage's array has these dimensions, and not merely these elements.
  bool has_own_shape() const {
    const auto recording = storage.device().executor().record();
    return is_its_storage() && (!storage.content() || *storage.content() == type);
  }

  // A copy that has.
  at::Tensor in_own_shape() const {
    return contiguous_copy(tensor.permute(order)).permute(hlo::inverse(order));
  }

  at::Tensor tensor;
  hlo::Dims order;
  hlo::Type type;
  Storage& storage;
};

bool has_dtype(const at::Tensor& x) {
  return lower::find_dtype(c10::toRealValueType(x.scalar_type())).has_value();
}

const Sharding* permuted(const Sharding* sharding, const hlo::Dims& order) {
  if (!sharding || sharding->is_manual()) return nullptr;
  std::vector<hlo::Dims> axes;
  for (const int64_t dim : order) axes.push_back(sharding->axes(dim));
  return Sharding::on(sharding->mesh(), std::move(axes));
}

graph::ValuePtr value_in_own_shape(const Laid& laid) {
  return value_of(laid.has_own_shape() ? laid.tensor : laid.in_own_shape());
}

Line line_if_wanted(Device& device) {
  return device.executor().advisor().wants_lines() ? host().user_line() : nullptr;
}

// A new contiguous tensor with what `record` appends, given the value of `x`.
template <class Record>
at::Tensor recorded_from(const at::Tensor& x, const hlo::Shape& shape, Record record) {
  TORCH_CHECK_NOT_IMPLEMENTED(!x.is_complex(),
                              "Manual sharding takes no complex numbers. Pass "
                              "torch.view_as_real of them.");
  if (BlockRecorder* recorder = BlockRecorder::current()) recorder->give_up();
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  at::Tensor result = at::empty(shape, x.options());
  if (result.numel() == 0) return result;
  const graph::ValuePtr value = value_of(contiguous_copy(x));
  const Line line = host().user_line();
  Storage& storage = storage_of(result);
  auto recording = storage.device().executor().record();
  storage.set_value(record(recording.trace(), value, line), recording.trace());
  return result;
}

}  // namespace

void mark_sharding(const at::Tensor& x, const Sharding* sharding) {
  if (x.numel() == 0) return;
  if (BlockRecorder* recorder = BlockRecorder::current()) recorder->give_up();
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const Laid laid(x);
  if (!laid.is_its_storage()) {
    // What repeats an element cannot be written to, and costs nothing to hold.
    if (at::has_internal_overlap(laid.tensor) == at::MemOverlap::Yes) return;
    const at::Tensor copy = laid.in_own_shape();
    mark_sharding(copy, sharding);
    laid.tensor.copy_(copy);
    return;
  }
  adopt_type(laid.tensor);
  const bool must_convert = !laid.has_own_shape() && !is_on_host(laid.tensor);
  const at::Tensor own = must_convert ? laid.in_own_shape() : laid.tensor;
  const Line line = line_if_wanted(laid.storage.device());
  auto recording = laid.storage.device().executor().record();
  if (must_convert) {
    laid.storage.set_mark({}, recording.trace());
    laid.storage.share(storage_of(own), recording.trace());
  }
  laid.storage.set_mark({laid.type, permuted(sharding, laid.order)}, recording.trace(), line);
}

void mark_like(const at::Tensor& model, const at::Tensor& unwritten) {
  // A block could not repeat it.
  if (!model.is_xla() || !unwritten.is_xla() || !Storage::has_marks || BlockRecorder::current())
    return;
  if (model.is_complex() != unwritten.is_complex() || !has_dtype(model) || !has_dtype(unwritten))
    return;
  if (const Sharding* mark = sharding_mark(model)) mark_sharding(unwritten, mark);
}

void clear_sharding(const at::Tensor& x) {
  mark_sharding(x, Sharding::whole());
  Storage& storage = storage_of(x);
  auto recording = storage.device().executor().record();
  storage.set_mark({}, recording.trace());
}

const Sharding* sharding_mark(const at::Tensor& x) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const Laid laid(x);
  const auto recording = laid.storage.device().executor().record();
  const Storage::Mark& mark = laid.storage.mark();
  if (!laid.is_its_storage() || mark.type != laid.type) return nullptr;
  return permuted(mark.sharding, hlo::inverse(laid.order));
}

const Sharding* sharding_of(const at::Tensor& x) {
  if (const Sharding* mark = sharding_mark(x)) return mark;
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const Laid laid(x);
  const graph::ValuePtr value = x.numel() > 0 ? value_in_own_shape(laid) : nullptr;
  if (!value) return nullptr;
  return permuted(laid.storage.device().executor().sharding_of(value), hlo::inverse(laid.order));
}

std::vector<at::Tensor> local_parts(const at::Tensor& x) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const Laid laid(x);
  runtime::Executor& executor = laid.storage.device().executor();
  const target::Target& target = executor.engine().target();
  const graph::ValuePtr value = x.numel() > 0 ? value_in_own_shape(laid) : nullptr;
  const Sharding* sharding = value ? executor.sharding_of(value) : nullptr;
  if (!value) sharding = permuted(sharding_mark(x), laid.order);
  const bool is_cut = sharding && !sharding->is_manual();
  const hlo::Type type = is_cut ? sharding->part(laid.type) : laid.type;
  const int places = target.partitions / target.hosts;
  std::vector<at::Tensor> parts;
  for (int place = 0; place < places; ++place) {
    at::Tensor part = at::empty(type.shape, laid.tensor.options().device(at::kCPU)).zero_();
    if (value)
      executor.read_part(value, place, {static_cast<std::byte*>(part.data_ptr()), part.nbytes()});
    part = part.permute(hlo::inverse(laid.order)).contiguous();
    parts.push_back(x.is_complex() ? at::view_as_complex(part) : part);
  }
  return parts;
}

void load_parts(const at::Tensor& x, const Sharding* sharding, std::vector<at::Tensor> parts) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const Laid laid(x);
  runtime::Executor& executor = laid.storage.device().executor();
  const target::Target& target = executor.engine().target();
  TORCH_CHECK_VALUE(laid.is_its_storage(),
                    "Shards cannot be loaded into a view of part of a "
                    "tensor. Load them into a clone, and copy that.");
  TORCH_CHECK_VALUE(std::ssize(parts) == target.partitions / target.hosts, "This host has ",
                    target.partitions / target.hosts, " devices, and got ", parts.size(),
                    " shards.");
  const hlo::Shape shape = sharding->part({.shape = x.sizes().vec()}).shape;
  std::vector<const void*> data;
  for (at::Tensor& part : parts) {
    TORCH_CHECK_VALUE(part.sizes() == shape && part.dtype() == x.dtype(), "A shard must be of ",
                      x.dtype(), c10::IntArrayRef(shape), ", with its padding, and one is of ",
                      part.dtype(), part.sizes(), ".");
    part = part.cpu().resolve_conj().resolve_neg();
    if (part.is_complex()) part = at::view_as_real(part);
    part = part.permute(laid.order).contiguous();
    data.push_back(part.const_data_ptr());
  }
  if (x.numel() == 0) return;
  const Storage::Mark mark{laid.type, permuted(sharding, laid.order)};
  auto recording = executor.record();
  laid.storage.set_mark({}, recording.trace());
  laid.storage.set_value(
      std::make_shared<graph::Value>(
          graph::Value{.type = mark.type,
                       .outcome = executor.engine().upload_parts(mark.type, mark.sharding, data)}),
      recording.trace());
  laid.storage.set_mark(mark, recording.trace());
}

at::Tensor to_manual(const at::Tensor& x, const Sharding* sharding, const hlo::DeviceMesh* mesh) {
  return recorded_from(x, sharding->part({.shape = x.sizes().vec()}).shape,
                       [&](graph::Trace& trace, const graph::ValuePtr& whole, Line line) {
                         return graph::as_manual_parts(trace, whole, sharding, mesh, line);
                       });
}

at::Tensor from_manual(const at::Tensor& parts, const Sharding* sharding,
                       const hlo::DeviceMesh* mesh, const hlo::Shape& shape) {
  const hlo::Shape expected = sharding->part({.shape = shape}).shape;
  TORCH_CHECK_VALUE(parts.sizes() == expected, "Divided in that way, a tensor of shape ",
                    c10::IntArrayRef(shape), " has parts of shape ", c10::IntArrayRef(expected),
                    ", not ", parts.sizes(), ". Correct full_shape or the partition spec.");
  return recorded_from(
      parts, shape, [&](graph::Trace& trace, const graph::ValuePtr& own, Line line) {
        return graph::as_whole(trace, own, {own->type.dtype, shape}, sharding, mesh, line);
      });
}

}  // namespace instep::device
