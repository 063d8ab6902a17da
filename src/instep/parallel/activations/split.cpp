#include "instep/parallel/activations/split.h"

#include <algorithm>

#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/full.h>
#include <ATen/ops/where.h>

#include "instep/collective/run.h"
#include "instep/device/descent.h"
#include "instep/device/transfer.h"
#include "instep/lower/dtype.h"
#include "instep/lower/view.h"
#include "instep/parallel/activations/by_parts.h"
#include "instep/parallel/activations/segments.h"

namespace instep::parallel {
namespace {

using collective::Group;

at::Tensor contiguous_view(const c10::Storage& storage, c10::ScalarType dtype,
                           const hlo::Shape& shape) {
  return device::make_tensor(storage, dtype, shape,
                             lower::dense_strides(shape, hlo::dim_range(0, std::ssize(shape))), 0);
}

// The outermost first. A dimension of size 1 lies just inside the one whose stride it shares.
hlo::Dims dims_by_stride(const at::Tensor& x) {
  hlo::Dims order = hlo::dim_range(0, x.dim());
  std::ranges::stable_sort(order, std::greater(),
                           [&](int64_t dim) { return std::pair(x.stride(dim), x.size(dim)); });
  return order;
}

int64_t position_in(const hlo::Dims& order, int64_t dim) {
  return std::ranges::find(order, dim) - order.begin();
}

hlo::Shape local_shape(const at::Tensor& whole, Place place) {
  hlo::Shape shape = whole.sizes().vec();
  shape[place.dim] = shape[place.dim] / place.period * place.run;
  return shape;
}

// An index, unlike an offset, is data: every rank runs the same program.
at::Tensor rank_as_data(const at::Tensor& x, const Group& group) {
  return at::full({1}, collective::rank_in(group, collective::Replica::of(x)),
                  x.options().dtype(at::kLong));
}

// This rank's part of a tensor that is not split, as a contiguous one.
at::Tensor cut(const at::Tensor& x, Place place, const Group& group) {
  const auto [dim, run, period] = place;
  const int64_t ranks = std::ssize(group);
  at::Tensor rounds = x.unflatten(dim, {x.size(dim) / period, period});
  if (run * ranks > period) {
    std::vector<int64_t> padding(2 * (x.dim() - dim));
    padding.back() = run * ranks - period;
    rounds = at::constant_pad_nd(rounds, padding);
  }
  return rounds.unflatten(dim + 1, {ranks, run})
      .index_select(dim + 1, rank_as_data(x, group))
      .reshape(local_shape(x, place));
}

// All of the tensor's storage, contiguous, in a shape that is natural to it. It may be undefined.
at::Tensor whole_storage(const at::Tensor& x) {
  if (device::covers_storage(x)) {
    return contiguous_view(x.storage(), x.scalar_type(), hlo::pick(x.sizes(), dims_by_stride(x)));
  }
  const device::Storage& storage = device::storage_of(x);
  const auto recording = storage.device().executor().record();
  const hlo::Type* content = storage.content();
  const bool fits = content && content->bytes() == storage.bytes() &&
                    content->dtype == lower::find_dtype(x.scalar_type());
  return fits ? contiguous_view(x.storage(), x.scalar_type(), content->shape) : at::Tensor();
}

}  // namespace

std::optional<Place> Stripes::place_in(const at::Tensor& view) const {
  if (view.numel() == 0) return std::nullopt;
  std::optional<Place> place;
  // How far the dimensions inside the divided one reach.
  int64_t reach = view.storage_offset() % period;
  for (int64_t dim = 0; dim < view.dim(); ++dim) {
    const int64_t stride = view.stride(dim);
    if (view.size(dim) == 1 || stride % period == 0) continue;
    if (!place && run % stride == 0 && period % stride == 0 &&
        view.size(dim) * stride % period == 0) {
      place = {.dim = dim, .run = run / stride, .period = period / stride};
    } else {
      reach += (view.size(dim) - 1) * stride;
    }
  }
  return place && reach < view.stride(place->dim) ? place : std::nullopt;
}

Split::Split(const at::Tensor& local, Place place, Group group, Axis axis)
    : storage_(local.storage()),
      dtype_(local.scalar_type()),
      shape_(local.sizes().vec()),
      place_(place),
      group_(std::move(group)),
      axis_(axis) {
  const int64_t stride = c10::multiply_integers(local.sizes().slice(place.dim + 1));
  stripes_ = {.run = place.run * stride, .period = place.period * stride};
}

std::shared_ptr<const Split> Split::of(const at::Tensor& tensor) {
  return std::dynamic_pointer_cast<const Split>(device::part_of(tensor));
}

at::Tensor Split::local() const { return contiguous_view(storage_, dtype_, shape_); }

std::optional<Place> Split::place_in(const at::Tensor& view) const {
  if (view.scalar_type() != dtype_ || view.is_conj() || view.is_neg()) return std::nullopt;
  return stripes_.place_in(view);
}

at::Tensor Split::local_view(const at::Tensor& view, Place place) const {
  const auto [run, period] = stripes_;
  const auto localized = [&](int64_t offset) { return offset / period * run + offset % period; };
  hlo::Shape strides = view.strides().vec();
  std::ranges::transform(strides, strides.begin(), localized);
  return device::make_tensor(storage_, dtype_, local_shape(view, place), strides,
                             localized(view.storage_offset()));
}

at::Tensor Split::among_zeros() const {
  const auto [dim, run, period] = place_;
  const at::Tensor rounds = local().unflatten(dim, {shape_[dim] / run, 1, run});
  hlo::Shape along_ranks(rounds.dim(), 1);
  along_ranks[dim + 1] = std::ssize(group_);
  const at::Tensor is_own = at::arange(std::ssize(group_), rounds.options().dtype(at::kLong))
                                .eq(rank_as_data(rounds, group_))
                                .view(along_ranks);
  at::Tensor whole = at::where(is_own, rounds, 0)
                         .flatten(dim + 1, dim + 2)
                         .narrow(dim + 1, 0, period)
                         .clone(at::MemoryFormat::Contiguous);
  device::set_lineage(whole, device::lineage_of(local()));
  return whole;
}

at::Tensor Split::joined() const {
  const auto [dim, run, period] = place_;
  const at::Tensor rounds = collective::run({.name = "the joining of a split activation",
                                             .kind = collective::Kind::kAllGather,
                                             .group = group_,
                                             .join_dim = dim + 1},
                                            {local().unflatten(dim, {shape_[dim] / run, run})})[0];
  at::Tensor whole = rounds.narrow(dim + 1, 0, period).clone(at::MemoryFormat::Contiguous);
  device::set_lineage(whole, device::lineage_of(local()));
  return whole;
}

bool Split::run(const c10::OperatorHandle& op, torch::jit::Stack& stack) const {
  return run_by_parts(op, stack);
}

void Split::divide_like(const at::Tensor& view, const at::Tensor& unwritten) const {
  if (const auto place = place_in(view)) divide(unwritten, *place, group_, axis_);
}

at::Tensor shown_whole(const at::Tensor& local, Place place, const Group& group,
                       const at::Tensor& like, Axis axis) {
  if (!device::covers_storage(local)) return shown_whole(local.clone(), place, group, like, axis);
  const int64_t dim = place.dim;
  hlo::Dims order = dims_by_stride(local);
  if (like.defined() && like.dim() == local.dim() && local.size(dim) == 1) {
    std::erase(order, dim);
    const auto is_inside = [&](int64_t other) {
      return local.size(other) > 1 && like.stride(other) < like.stride(dim);
    };
    order.insert(std::ranges::find_if(order, is_inside), dim);
  }
  hlo::Shape shape = local.sizes().vec();
  shape[dim] = shape[dim] / place.run * place.period;
  at::Tensor whole =
      device::make_tensor(device::Device::at(local.device().index()), local.scalar_type(), shape,
                          lower::dense_strides(shape, order));
  if (whole.numel() == 0) return whole;
  place.dim = position_in(order, dim);
  const at::Tensor ordered =
      contiguous_view(local.storage(), local.scalar_type(), hlo::pick(local.sizes(), order));
  device::storage_of(whole).set_part(std::make_shared<Split>(ordered, place, group, axis));
  return whole;
}

at::Tensor own_part(const at::Tensor& given, Place place, const Group& group) {
  const at::Tensor x = within_segment(given);
  const auto split = Split::of(x);
  if (split && split->group() == group && split->place_in(x) == place) {
    return split->local_view(x, place);
  }
  device::join(x);
  // An op's result takes the order of its operands' dimensions, so that order is kept.
  const bool is_broadcast = std::ranges::count(x.strides(), 0) > 0;
  const hlo::Dims order = is_broadcast ? hlo::dim_range(0, x.dim()) : dims_by_stride(x);
  hlo::Dims back(order.size());
  for (int64_t dim = 0; dim < x.dim(); ++dim) back[dim] = position_in(order, dim);
  place.dim = back[place.dim];
  return cut(x.detach().permute(order), place, group).permute(back);
}

void join_outputs(const std::vector<at::Tensor>& outputs) {
  for (const at::Tensor& x : outputs) {
    const auto split = Split::of(x);
    const std::optional<Place> place = split ? split->place_in(x) : std::nullopt;
    if (place && split->axis() == Axis::kContext) {
      join_outputs({split->local_view(x, *place)});
    } else if (!place || place->dim != x.dim() - 1) {
      device::join(x);
    }
  }
}

collective::Tensors reduced_parts(const collective::Tensors& partial, collective::Reduce reduce,
                                  const Group& group) {
  collective::Tensors totals = collective::run({.name = "a sum over a split activation",
                                                .kind = collective::Kind::kAllReduce,
                                                .op = reduce,
                                                .group = group},
                                               partial);
  for (size_t i = 0; i < totals.size(); ++i) {
    device::set_lineage(totals[i], device::lineage_of(partial[i]));
  }
  return totals;
}

// A weight or a buffer stays whole, so that one replica can read it alone.
bool may_be_divided(const at::Tensor& written) {
  if (written.requires_grad()) return !written.is_leaf();
  const device::Storage& storage = device::storage_of(written);
  return storage.written() == 0 || storage.is_of_this_backward();
}

bool divide(const at::Tensor& x, Place place, const Group& group, Axis axis) {
  const int64_t stride = x.stride(place.dim);
  const Stripes stripes{.run = place.run * stride, .period = place.period * stride};
  if (stride == 0 || x.is_conj() || x.is_neg() || stripes.place_in(x) != place) return false;
  const at::Tensor all = whole_storage(x);
  const std::optional<Place> in_all = all.defined() ? stripes.place_in(all) : std::nullopt;
  if (!in_all) return false;
  device::Storage& storage = device::storage_of(x);
  const at::Tensor local = storage.written() == 0
                               ? at::empty(local_shape(all, *in_all), x.options())
                               : cut(all, *in_all, group);
  storage.set_part(std::make_shared<Split>(local, *in_all, group, axis));
  return true;
}

at::Tensor held_part(const at::Tensor& x) {
  const auto split = Split::of(x);
  return split ? held_part(split->local()) : x;
}

}  // namespace instep::parallel
