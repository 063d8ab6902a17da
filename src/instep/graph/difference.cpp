#include "instep/graph/difference.h"

#include <algorithm>
#include <optional>

namespace instep::graph {
namespace {

constexpr const char* kRepeatTheOps =
    "run the same ops in each step, and end each with instep.sync()";

std::string describe(const hlo::Type& type) { return text(type.dtype, "[", join(type.shape), "]"); }

std::vector<hlo::Type> array_parameters(const Fragment& call) {
  std::vector<hlo::Type> types;
  for (const auto& [kind, type] : call.parameters) {
    if (kind == Parameter::Kind::kArray) types.push_back(type);
  }
  return types;
}

std::optional<Difference> in_types(std::string_view role, const std::vector<hlo::Type>& types,
                                   const std::vector<hlo::Type>& earlier) {
  if (types.size() != earlier.size()) {
    return Difference{.description = text(types.size(), " ", role, "s, was ", earlier.size()),
                      .cure = "keep the number of tensors the same"};
  }
  const auto [now, before] = std::ranges::mismatch(types, earlier);
  if (now == types.end()) return std::nullopt;
  Difference found{.description = text(role, " ", describe(*now), ", was ", describe(*before)),
                   .cure = "keep to one dtype and a few shapes"};
  if (now->dtype == before->dtype && now->rank() == before->rank()) {
    const auto [length, was] = std::ranges::mismatch(now->shape, before->shape);
    found.description = text(role, " length ", *length, ", was ", *was, " (dim ",
                             length - now->shape.begin(), " of ", describe(*now), ")");
    found.cure = "pad to a few sizes";
  }
  return found;
}

Difference in_calls(const Fragment& now, const Fragment& before) {
  if (now.op != before.op) {
    return {.description = text(now.op, " runs where ", before.op, " did"), .cure = kRepeatTheOps};
  }
  std::optional found = in_types("input", array_parameters(now), array_parameters(before));
  if (!found) found = in_types("result", now.results, before.results);
  if (!found) {
    found = {.description = "another dimension, bound, stride or like constant",
             .cure = "keep it to a few values, or pass it in a tensor"};
  }
  found->description.insert(0, now.op + " has ");
  return *std::move(found);
}

// For two programs that make the same calls. Returns the call that is to blame, if any is.
std::optional<size_t> first_with_other_tensors(const Program& now, const Program& before) {
  const auto wire = std::ranges::mismatch(now.wiring, before.wiring).in1 - now.wiring.begin();
  int64_t wires = 0;
  for (size_t i = 0; i < now.calls.size(); ++i) {
    wires += std::ssize(array_parameters(*now.calls[i]));
    if (wire < wires) return i;
  }
  return std::nullopt;
}

// Likewise, for two that also pass the same arrays.
std::optional<size_t> first_with_other_holders(const Program& now, const Program& before) {
  const auto [ours, theirs] = std::ranges::mismatch(now.outputs, before.outputs);
  int64_t array = std::numeric_limits<int>::max();
  if (ours != now.outputs.end()) array = ours->array;
  if (theirs != before.outputs.end()) array = std::min<int64_t>(array, theirs->array);
  int64_t arrays = std::ssize(now.inputs);
  for (size_t i = 0; i < now.calls.size(); ++i) {
    arrays += std::ssize(now.calls[i]->results);
    if (array < arrays) return i;
  }
  return std::nullopt;
}

}  // namespace

Difference difference(const Program& now, const Program& before) {
  const auto [call, earlier_call] = std::ranges::mismatch(now.calls, before.calls);
  const size_t same_calls = call - now.calls.begin();
  std::optional<size_t> culprit;
  Difference found{.description = "the same step again",
                   .cure = "use fewer shapes, so that the programs stay in memory"};
  if (call != now.calls.end() && earlier_call != before.calls.end()) {
    culprit = same_calls;
    found = in_calls(**call, **earlier_call);
  } else if (now.calls.size() != before.calls.size()) {
    if (call != now.calls.end()) culprit = same_calls;
    found = {.description = text("a step of ", now.calls.size(), " ops, was ", before.calls.size()),
             .cure = kRepeatTheOps};
  } else if (const auto rewired = first_with_other_tensors(now, before)) {
    culprit = rewired;
    found = {.description = text(now.calls[*rewired]->op, " takes other tensors than it did"),
             .cure = kRepeatTheOps};
  } else if (const auto held = first_with_other_holders(now, before)) {
    culprit = held;
    found = {.description = text("other tensors are still held around ", now.calls[*held]->op),
             .cure = "keep the same results, and the same copies, past the end of each step"};
  }
  if (culprit) found.line = now.lines[*culprit];
  const auto op = [](const FragmentPtr& each) -> const std::string& { return each->op; };
  const size_t same_ops =
      std::ranges::mismatch(now.calls, before.calls, {}, op, op).in1 - now.calls.begin();
  found.has_same_ops = same_ops == now.calls.size() && same_ops == before.calls.size();
  found.likeness = same_ops + (found.has_same_ops ? 1 : 0);
  return found;
}

}  // namespace instep::graph
