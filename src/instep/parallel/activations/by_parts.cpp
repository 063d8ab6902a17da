#include "instep/parallel/activations/by_parts.h"

#include <algorithm>
#include <cctype>

#include <ATen/ops/empty.h>
#include <ATen/ops/native_dropout.h>
#include <ATen/ops/native_dropout_backward.h>
#include <ATen/ops/zeros.h>

#include "instep/device/copy.h"
#include "instep/device/descent.h"
#include "instep/device/ivalues.h"
#include "instep/lower/arguments.h"
#include "instep/parallel/activations/rules.h"
#include "instep/parallel/activations/segments.h"
#include "instep/parallel/activations/shared_heads.h"
#include "instep/parallel/activations/split.h"

namespace instep::parallel {
namespace {

using collective::Group;
using torch::jit::Stack;

// The labels of one tensor.
class Labels {
 public:
  Labels(const std::vector<std::string>& all, size_t place, int64_t rank)
      : text_(all[std::min(place, all.size() - 1)]),
        shift_(std::ssize(text_) - rank),
        rank_(rank) {}

  int at(int64_t dim) const { return std::tolower(written_at(dim)); }
  bool may_broadcast(int64_t dim) const { return std::isupper(written_at(dim)) != 0; }
  std::optional<int64_t> dim_of(int label) const {
    for (int64_t dim = 0; dim < rank_; ++dim) {
      if (at(dim) == label) return dim;
    }
    return std::nullopt;
  }

 private:
  char written_at(int64_t dim) const {
    return dim + shift_ < 0 ? Rule::kIndivisible : text_[dim + shift_];
  }

  std::string_view text_;
  int64_t shift_;
  int64_t rank_;
};

struct Operand {
  at::Tensor tensor;
  Labels labels;
  bool is_written;
  // Nothing for one that every rank needs whole.
  std::optional<Place> place;
};

// One call of an op. The first operand that is split leads, and the others follow its division.
class PartedCall {
 public:
  PartedCall(const c10::OperatorHandle& op, Rule rule, std::span<const c10::IValue> arguments)
      : op_(op), rule_(std::move(rule)), arguments_(arguments) {
    for (size_t i = 0; i < arguments.size(); ++i) {
      device::for_each_tensor(arguments.subspan(i, 1), [&](const at::Tensor& x) {
        operands_.push_back({.tensor = x,
                             .labels = Labels(rule_.arguments, i, x.dim()),
                             .is_written = lower::is_written(op.schema().arguments()[i])});
      });
    }
  }
  PartedCall(const PartedCall&) = delete;
  PartedCall& operator=(const PartedCall&) = delete;

  // Returns whether the op can run by parts. It joins the operands that stand in the way.
  bool arrange() {
    while (choose_lead(Axis::kContext) || choose_lead(Axis::kTensor)) {
      if (!std::ranges::all_of(operands_, [&](Operand& each) { return follow_lead(each); }) ||
          (is_padded() && is_reduced())) {
        return false;
      }
      const auto misfit = std::ranges::find_if(operands_, [&](const Operand& each) {
        const auto split = Split::of(each.tensor);
        return split && (!each.place || split->group() != group_ ||
                         split->place_in(each.tensor) != each.place);
      });
      if (misfit == operands_.end()) return divide_destination();
      device::join(misfit->tensor);
    }
    return false;
  }

  Stack run() const {
    Stack stack;
    auto operand = operands_.begin();
    for (const c10::IValue& argument : arguments_) {
      stack.push_back(device::map_tensors(argument, [&](const at::Tensor& x) {
        const std::optional<Place>& place = (operand++)->place;
        return place ? own_part(x, *place, group_) : x;
      }));
    }
    op_.callBoxedForDispatchKey(c10::DispatchKey::XLA, stack);
    if (operands_[0].is_written) return {operands_[0].tensor};
    std::vector<c10::IValue*> partial;
    for (size_t i = 0; i < stack.size(); ++i) {
      const at::Tensor local = stack[i].toTensor();
      if (!local.defined()) continue;
      if (const auto dim = Labels(rule_.results, i, local.dim()).dim_of(label_)) {
        stack[i] = shown_whole(local, place_along(*dim, local.size(*dim) * ranks()), group_,
                               rule_.is_pointwise ? lead_ : at::Tensor(), axis_);
      } else {
        partial.push_back(&stack[i]);
      }
    }
    if (!partial.empty()) reduce(partial);
    return stack;
  }

 private:
  int64_t ranks() const { return std::ssize(group_); }
  int64_t lead_size() const { return lead_.size(place_.dim); }
  bool is_padded() const { return place_.run * ranks() != place_.period; }
  bool is_reduced() const {
    return std::ranges::any_of(rule_.results, [&](const std::string& labels) {
      return std::ranges::none_of(labels, [&](char each) { return std::tolower(each) == label_; });
    });
  }

  bool choose_lead(Axis axis) {
    return std::ranges::any_of(operands_, [&](const Operand& each) {
      const auto split = Split::of(each.tensor);
      if (!split || split->axis() != axis) return false;
      const std::optional<Place> place = split->place_in(each.tensor);
      if (!place || each.labels.at(place->dim) == Rule::kIndivisible) {
        device::join(each.tensor);
        return false;
      }
      lead_ = each.tensor;
      place_ = *place;
      label_ = each.labels.at(place->dim);
      group_ = split->group();
      axis_ = axis;
      return true;
    });
  }

  Place place_along(int64_t dim, int64_t size) const {
    if (rule_.sizes != Rule::Sizes::kGrouped) return {dim, place_.run, place_.period};
    const int64_t period = size / (lead_size() / place_.period);
    return {dim, period / ranks(), period};
  }

  // Gives it its place. It fails for a mistake too, so that the error shows the whole shapes.
  bool follow_lead(Operand& operand) const {
    const at::Tensor& x = operand.tensor;
    operand.place.reset();
    if (x.device() != lead_.device()) return x.dim() == 0 && !operand.is_written;
    const bool differs_by_rank =
        !Split::of(x) && device::lineage_of(x).extent == graph::Lineage::Extent::kOwnPart;
    if (differs_by_rank) return false;
    const std::optional<int64_t> dim = operand.labels.dim_of(label_);
    // cat skips an empty vector, whatever the rank of the rest.
    const bool is_skipped = rule_.sizes == Rule::Sizes::kSummed && x.sizes().equals({0});
    if (!dim || is_skipped || (x.size(*dim) == 1 && operand.labels.may_broadcast(*dim))) {
      return !operand.is_written;
    }
    const int64_t size = x.size(*dim);
    operand.place = place_along(*dim, size);
    switch (rule_.sizes) {
      case Rule::Sizes::kEqual:
        return size == lead_size();
      case Rule::Sizes::kSummed:
        return size % place_.period == 0;
      case Rule::Sizes::kGrouped:
        break;
    }
    return !is_padded() && size > 0 && size % (lead_size() / place_.period * ranks()) == 0;
  }

  bool divide_destination() const {
    const Operand& first = operands_[0];
    if (!first.is_written || Split::of(first.tensor)) return true;
    const auto is_alias = [&](const Operand& each) {
      return each.tensor.is_alias_of(first.tensor);
    };
    return first.place && std::ranges::count_if(operands_, is_alias) == 1 &&
           may_be_divided(first.tensor) && divide(first.tensor, *first.place, group_, axis_);
  }

  void reduce(const std::vector<c10::IValue*>& results) const {
    collective::Tensors partial;
    for (const c10::IValue* result : results) partial.push_back(result->toTensor());
    const collective::Tensors totals = reduced_parts(partial, rule_.reduce, group_);
    for (size_t i = 0; i < totals.size(); ++i) *results[i] = totals[i];
  }

  const c10::OperatorHandle& op_;
  Rule rule_;
  std::span<const c10::IValue> arguments_;
  c10::SmallVector<Operand, 4> operands_;
  at::Tensor lead_;
  Place place_;
  int label_ = 0;
  Group group_;
  Axis axis_ = Axis::kTensor;
};

// Numbers are drawn for the whole, and a rank keeps its part. So they do not depend on whether a
// tensor has been joined, which may differ when a checkpoint runs again.
std::optional<Stack> fill_at_random(const c10::OperatorHandle& op,
                                    std::span<const c10::IValue> arguments) {
  const at::Tensor& filled = arguments[0].toTensor();
  if (!Split::of(filled)) return std::nullopt;
  Stack stack(arguments.begin(), arguments.end());
  stack[0] = at::empty(filled.sizes(), filled.options());
  op.callBoxedForDispatchKey(c10::DispatchKey::XLA, stack);
  device::copy(filled, stack[0].toTensor());
  return Stack{filled};
}

Stack drop_out(std::span<const c10::IValue> arguments) {
  const at::Tensor& x = arguments[0].toTensor();
  const double chance = arguments[1].toOptional<double>().value_or(0);
  const std::optional<bool> is_training = arguments[2].toOptional<bool>();
  const at::Tensor is_kept =
      std::get<1>(at::native_dropout(at::zeros(x.sizes(), x.options()), chance, is_training));
  device::part_of(x)->divide_like(x, is_kept);
  const double scale = is_training == false || chance == 1 ? 1 : 1 / (1 - chance);
  return {at::native_dropout_backward(x, is_kept, scale), is_kept};
}

// What an op may read in place of `x`, so that less is joined. Phi-3 slices nothing off its heads.
at::Tensor least_of(const at::Tensor& x) {
  const bool needs_no_part = x.numel() == 0 && device::part_of(x);
  return needs_no_part ? at::empty(x.sizes(), x.options()) : within_segment(x);
}

std::optional<Stack> run_on_less(const c10::OperatorHandle& op,
                                 std::span<const c10::IValue> arguments) {
  const auto read = arguments.subspan(lower::is_written(op.schema().arguments()[0]) ? 1 : 0);
  bool gains = false;
  device::for_each_tensor(read, [&](const at::Tensor& x) { gains |= !least_of(x).is_same(x); });
  if (!gains) return std::nullopt;
  Stack stack(arguments.begin(), read.begin());
  for (const c10::IValue& each : read) stack.push_back(device::map_tensors(each, least_of));
  op.callBoxedForDispatchKey(c10::DispatchKey::XLA, stack);
  return stack;
}

std::optional<Stack> results_by_parts(const c10::OperatorHandle& op,
                                      std::span<const c10::IValue> arguments) {
  if (op.schema().name() == "aten::native_dropout") return drop_out(arguments);
  if (op.hasTag(at::Tag::nondeterministic_seeded) && op.schema().name().ends_with('_')) {
    return fill_at_random(op, arguments);
  }
  std::optional<Rule> rule = rule_for(op, arguments);
  if (!rule) return std::nullopt;
  if (auto results = run_on_less(op, arguments)) return results;
  if (auto results = run_by_segments(op, *rule, arguments)) return results;
  if (rule->sizes == Rule::Sizes::kGrouped) {
    if (auto results = attend_with_copied_heads(op, arguments)) return results;
  } else if (op.schema().name() == "aten::sum") {
    if (auto results = sum_over_copies(op, arguments)) return results;
  }
  PartedCall call(op, *std::move(rule), arguments);
  return call.arrange() ? std::optional(call.run()) : std::nullopt;
}

}  // namespace

bool run_by_parts(const c10::OperatorHandle& op, Stack& stack) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const size_t count = op.schema().arguments().size();
  const std::optional<Stack> results = results_by_parts(op, std::span(stack).last(count));
  if (!results) return false;
  torch::jit::drop(stack, count);
  stack.insert(stack.end(), results->begin(), results->end());
  return true;
}

}  // namespace instep::parallel
