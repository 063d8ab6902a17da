#include "instep/advice/difference.h"

#include <algorithm>
#include <optional>
#include <ranges>

namespace instep::advice {
namespace {

constexpr const char* kRepeatTheOps =
    "run the same ops in each step, and end each with instep.sync()";

std::string describe(const hlo::Type& type) { return text(type.dtype, "[", join(type.shape), "]"); }

std::vector<hlo::Type> array_parameters(const graph::Fragment& call) {
  std::vector<hlo::Type> types;
  for (const auto& [kind, type] : call.parameters) {
    if (kind == graph::Parameter::Kind::kArray) types.push_back(type);
  }
  return types;
}

std::optional<Difference> in_types(std::string_view role, const std::vector<hlo::Type>& types,
                                   const std::vector<hlo::Type>& earlier) {
  if (types.size() != earlier.size()) {
    return Difference{.description = text(types.size(), " ", role, "s, was ", earlier.size()),
                      .cure = "keep the number of tensors the same",
                      .is_in_shapes = true};
  }
  const auto [now, before] = std::ranges::mismatch(types, earlier);
  if (now == types.end()) return std::nullopt;
  Difference found{.description = text(role, " ", describe(*now), ", was ", describe(*before)),
                   .cure = "keep to one dtype and a few shapes"};
  if (now->dtype == before->dtype && now->rank() == before->rank()) {
    const auto [length, was] = std::ranges::mismatch(now->shape, before->shape);
    found.description = text(role, " length ", *length, ", was ", *was, " (dim ",
                             length - now->shape.begin(), " of ", describe(*now), ")");
    found.cure = role == "input" ? "pad to a few sizes" : "keep it to a few sizes";
    found.is_in_shapes = true;
    found.is_in_inputs = role == "input";
  }
  return found;
}

Difference in_calls(const graph::Fragment& now, const graph::Fragment& before) {
  if (now.op != before.op) {
    return {.description = text(now.op, " runs where ", before.op, " did"), .cure = kRepeatTheOps};
  }
  std::optional found = in_types("input", array_parameters(now), array_parameters(before));
  if (!found) found = in_types("result", now.results, before.results);
  if (!found && now.mark.sharding) {
    found = {.description = "another sharding",
             .cure = "mark the same tensors in the same way in every step"};
  }
  if (!found) {
    found = {.description = "another dimension, bound, stride or like constant",
             .cure = "keep it to a few values, or pass it in a tensor"};
  }
  found->description.insert(0, now.op + " has ");
  return *std::move(found);
}

// For two programs that make the same calls. Returns the call that is to blame, if any is.
std::optional<size_t> first_with_other_tensors(const graph::Program& now,
                                               const graph::Program& before) {
  const auto wire = std::ranges::mismatch(now.wiring, before.wiring).in1 - now.wiring.begin();
  int64_t wires = 0;
  for (size_t i = 0; i < now.calls.size(); ++i) {
    wires += static_cast<int64_t>(now.calls[i]->array_count());
    if (wire < wires) return i;
  }
  return std::nullopt;
}

// Likewise, for two that also pass the same arrays.
std::optional<size_t> first_with_other_holders(const graph::Program& now,
                                               const graph::Program& before) {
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

// For each call, its outputs: which result each is, and its donor.
std::vector<Key> kept_results(const graph::Program& program) {
  std::vector<Key> kept;
  auto output = program.outputs.begin();
  int64_t first = std::ssize(program.inputs);
  for (const graph::FragmentPtr& call : program.calls) {
    Key& words = kept.emplace_back();
    const int64_t end = first + std::ssize(call->results);
    for (; output != program.outputs.end() && output->array < end; ++output) {
      words.insert(words.end(), {output->array - first, output->donor});
    }
    first = end;
  }
  return kept;
}

// The call before a meeting only gathers its inputs, so it goes by the meeting's name.
std::string name_of(const graph::Program& program, size_t index) {
  for (const graph::FragmentPtr& call :
       program.calls | std::views::drop(index) | std::views::take(2)) {
    if (call->meeting) return call->meeting->description;
  }
  const graph::Fragment& call = *program.calls[index];
  return call.results.empty() ? call.op : text(call.op, " (", describe(call.results[0]), ")");
}

}  // namespace

Difference difference(const graph::Program& now, const graph::Program& before) {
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
  } else if (now.shardings != before.shardings) {
    found = {.description = "an input has another sharding", .cure = "mark it"};
  } else if (const auto held = first_with_other_holders(now, before)) {
    culprit = held;
    found = {.description = text("other tensors are still held around ", now.calls[*held]->op),
             .cure = "keep the same results, and the same copies, past the end of each step"};
  }
  if (culprit) found.line = now.lines[*culprit];
  const auto op = [](const graph::FragmentPtr& each) -> const std::string& { return each->op; };
  const size_t same_ops =
      std::ranges::mismatch(now.calls, before.calls, {}, op, op).in1 - now.calls.begin();
  found.has_same_ops = same_ops == now.calls.size() && same_ops == before.calls.size();
  found.likeness = same_ops + (found.has_same_ops ? 1 : 0);
  return found;
}

std::vector<CallMark> marks_of(const graph::Program& program) {
  std::vector<Key> arrays = kept_results(program);
  std::vector<CallMark> marks;
  auto wire = program.wiring.begin();
  for (size_t i = 0; i < program.calls.size(); ++i) {
    for (size_t taken = 0; taken < program.calls[i]->array_count(); ++taken, ++wire) {
      // Counted so that one more input does not change the marks before its first use.
      arrays[i].push_back(*wire < std::ssize(program.inputs) ? -1 - *wire
                                                             : *wire - std::ssize(program.inputs));
    }
    marks.push_back({.fragment = program.calls[i]->digest, .arrays = KeyHash()(arrays[i])});
  }
  return marks;
}

Parting find_parting(std::span<const CallMark> a, std::span<const CallMark> b) {
  const auto first_in = [&](auto field) {
    return static_cast<size_t>(std::ranges::mismatch(a, b, {}, field, field).in1 - a.begin());
  };
  if (const size_t call = first_in(&CallMark::fragment); call < a.size()) return {.call = call};
  return {.call = first_in(&CallMark::arrays), .has_same_fragments = true};
}

std::string account_of(const graph::Program& program, Parting parting) {
  if (parting.call >= program.calls.size()) {
    return text("ends its step after ", *program.line_near(program.calls.size() - 1));
  }
  const std::string what =
      text(name_of(program, parting.call), " at ", *program.line_near(parting.call));
  if (!parting.has_same_fragments) return "runs " + what;
  return (kept_results(program)[parting.call].empty() ? "drops the result of "
                                                      : "keeps the result of ") +
         what;
}

}  // namespace instep::advice
