#include "instep/parallel/activations/segments.h"

#include <algorithm>
#include <set>

#include <ATen/ExpandUtils.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/slice_backward_native.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include "instep/device/ivalues.h"
#include "instep/device/transfer.h"
#include "instep/lower/arguments.h"
#include "instep/parallel/activations/by_parts.h"
#include "instep/parallel/activations/split.h"

namespace instep::parallel {
namespace {

using collective::Tensors;
using torch::jit::Stack;

std::optional<Place> place_along_features(const at::Tensor& x) {
  const auto split = Split::of(x);
  const std::optional<Place> place = split ? split->place_in(x) : std::nullopt;
  return place && place->dim == x.dim() - 1 ? place : std::nullopt;
}

class Segments final : public device::Part {
 public:
  // Each is contiguous, covers its storage, and is not used again.
  explicit Segments(Tensors segments) { assign(std::move(segments)); }

  static std::shared_ptr<const Segments> of(const at::Tensor& x) {
    return std::dynamic_pointer_cast<const Segments>(device::part_of(x));
  }

  void assign(Tensors segments) const {
    const std::optional<Place> first = place_along_features(segments[0]);
    const auto is_alike = [&](const at::Tensor& x) { return place_along_features(x) == first; };
    const bool are_one = first && std::ranges::all_of(segments, is_alike);
    segments_ = are_one ? Tensors{at::cat(segments, -1)} : std::move(segments);
  }

  std::vector<int64_t> ends() const {
    std::vector<int64_t> ends;
    int64_t end = 0;
    for (const at::Tensor& segment : segments_) ends.push_back(end += segment.size(-1));
    return ends;
  }

  at::Tensor within_one(const at::Tensor& view) const {
    if (view.dtype() != segments_[0].dtype() || view.is_conj() || view.is_neg()) return view;
    const std::vector<int64_t> limits = ends();
    const int64_t row = limits.back();
    const int64_t first = view.storage_offset() % row;
    int64_t last = first;
    for (int64_t dim = 0; dim < view.dim(); ++dim) {
      last += (view.size(dim) - 1) * (view.stride(dim) % row);
    }
    const auto end = std::ranges::upper_bound(limits, first);
    if (view.numel() == 0 || last >= *end) return view;
    const at::Tensor& segment = segments_[end - limits.begin()];
    const int64_t width = segment.size(-1);
    const auto narrowed = [&](int64_t offset) { return offset / row * width + offset % row; };
    hlo::Shape strides = view.strides().vec();
    std::ranges::transform(strides, strides.begin(), narrowed);
    return device::make_tensor(segment.storage(), view.scalar_type(), view.sizes(), strides,
                               narrowed(view.storage_offset()) - (*end - width));
  }

  at::Tensor joined() const override {
    std::ranges::for_each(segments_, device::join);
    return at::cat(segments_, -1);
  }

  bool run(const c10::OperatorHandle& op, Stack& stack) const override {
    return run_by_parts(op, stack);
  }

  void divide_like(const at::Tensor& view, const at::Tensor& unwritten) const override {
    const at::Tensor inner = within_one(view);
    const auto part = inner.is_same(view) ? nullptr : device::part_of(inner);
    if (part) part->divide_like(inner, unwritten);
  }

 private:
  // A write in place replaces them.
  mutable Tensors segments_;
};

at::Tensor side_by_side(Tensors segments) {
  hlo::Shape shape = segments[0].sizes().vec();
  const at::TensorOptions options = segments[0].options();
  auto part = std::make_shared<Segments>(std::move(segments));
  shape.back() = part->ends().back();
  at::Tensor whole = at::empty(shape, options);
  device::storage_of(whole).set_part(std::move(part));
  return whole;
}

// `cat`'s own rule serves tensors that are all divided alike.
std::optional<Stack> concatenate_unlike(std::span<const c10::IValue> arguments) {
  Tensors given = arguments[0].toTensorVector();
  const auto lead = std::ranges::find_if(
      given, [](const at::Tensor& x) { return place_along_features(x).has_value(); });
  if (lead == given.end()) return std::nullopt;
  const int64_t last = lead->dim() - 1;
  const auto fits = [&](const at::Tensor& x) {
    return x.dim() == lead->dim() && x.numel() > 0 && x.dtype() == lead->dtype() &&
           x.device() == lead->device() &&
           x.sizes().slice(0, last) == lead->sizes().slice(0, last) &&
           x.suggest_memory_format() == at::MemoryFormat::Contiguous;
  };
  const Place place = place_along_features(*lead).value_or(Place());
  const auto follows = [&](const at::Tensor& x) {
    return x.size(-1) % place.period == 0 && place_along_features(x).value_or(place) == place;
  };
  const int64_t dim = arguments[1].toInt();
  if ((dim != -1 && dim != last) || !std::ranges::all_of(given, fits) ||
      std::ranges::all_of(given, follows)) {
    return std::nullopt;
  }
  for (at::Tensor& x : given) x = x.clone(at::MemoryFormat::Contiguous);
  return Stack{side_by_side(std::move(given))};
}

// Where any operand's segments end. It is empty unless all are `lead`'s rows, or broadcast on them.
std::set<int64_t> common_ends(const at::Tensor& lead, std::span<const c10::IValue> arguments) {
  std::set<int64_t> ends;
  bool all_fit = lead.dim() > 0 && lead.numel() > 0;
  device::for_each_tensor(arguments, [&](const at::Tensor& x) {
    all_fit = all_fit && x.is_contiguous() && at::is_expandable_to(x.sizes(), lead.sizes());
    if (const auto segments = Segments::of(x)) {
      const std::vector<int64_t> own = segments->ends();
      all_fit = all_fit && x.dim() > 0 && device::covers_storage(x) && x.size(-1) == own.back();
      ends.insert(own.begin(), own.end());
    }
  });
  return all_fit ? ends : std::set<int64_t>();
}

std::optional<Stack> run_on_each_segment(const c10::OperatorHandle& op,
                                         std::span<const c10::IValue> arguments) {
  if (!arguments[0].isTensor() || op.schema().returns().size() != 1) return std::nullopt;
  const at::Tensor& lead = arguments[0].toTensor();
  const std::set<int64_t> ends = common_ends(lead, arguments);
  if (ends.empty() || !lead.is_xla() || *ends.rbegin() != lead.size(-1)) return std::nullopt;
  const bool is_written = lower::is_written(op.schema().arguments()[0]);
  const auto held = Segments::of(lead);
  if (is_written && !held &&
      (device::part_of(lead) || !device::covers_storage(lead) || !may_be_divided(lead))) {
    return std::nullopt;
  }
  const bool is_blank = is_written && !held && device::storage_of(lead).written() == 0;

  Tensors results;
  int64_t start = 0;
  for (const int64_t end : ends) {
    Stack stack;
    for (const c10::IValue& argument : arguments) {
      stack.push_back(device::map_tensors(argument, [&](const at::Tensor& x) {
        return x.dim() == 0 || x.size(-1) == 1 ? x : within_segment(x.slice(-1, start, end));
      }));
    }
    if (is_written) {
      const at::Tensor old = stack[0].toTensor();
      stack[0] = is_blank ? at::empty(old.sizes(), old.options())
                          : old.clone(at::MemoryFormat::Contiguous);
    }
    op.callBoxedForDispatchKey(c10::DispatchKey::XLA, stack);
    results.push_back(stack[0].toTensor());
    if (!results.back().is_contiguous()) return std::nullopt;
    start = end;
  }
  if (!is_written) return Stack{side_by_side(std::move(results))};
  if (held) {
    held->assign(std::move(results));
  } else {
    device::storage_of(lead).set_part(std::make_shared<Segments>(std::move(results)));
  }
  return Stack{lead};
}

// PyTorch's writes into zeros, which could be divided in one way only.
at::Tensor gradient_of_slice(const at::Tensor& grad, at::IntArrayRef sizes, int64_t dim,
                             int64_t start, int64_t end, int64_t step) {
  const bool is_segment = place_along_features(grad) && std::ssize(sizes) == grad.dim() &&
                          (dim == -1 || dim == grad.dim() - 1) && step == 1 &&
                          grad.size(-1) < sizes.back();
  if (!is_segment) return at::native::slice_backward(grad, sizes, dim, start, end, step);
  const int64_t before = std::max<int64_t>(start < 0 ? start + sizes.back() : start, 0);
  const int64_t after = sizes.back() - before - grad.size(-1);
  const auto zeros = [&](int64_t width) {
    hlo::Shape shape = sizes.vec();
    shape.back() = width;
    return at::zeros(shape, grad.options());
  };
  Tensors segments;
  if (before != 0) segments.push_back(zeros(before));
  segments.push_back(grad.clone(at::MemoryFormat::Contiguous));
  if (after != 0) segments.push_back(zeros(after));
  return side_by_side(std::move(segments));
}

}  // namespace

at::Tensor within_segment(const at::Tensor& x) {
  const auto segments = Segments::of(x);
  return segments ? segments->within_one(x) : x;
}

std::optional<Stack> run_by_segments(const c10::OperatorHandle& op, const Rule& rule,
                                     std::span<const c10::IValue> arguments) {
  if (rule.sizes == Rule::Sizes::kSummed) return concatenate_unlike(arguments);
  return rule.is_pointwise ? run_on_each_segment(op, arguments) : std::nullopt;
}

TORCH_LIBRARY_IMPL(aten, XLA, library) { library.impl("slice_backward", gradient_of_slice); }

}  // namespace instep::parallel
