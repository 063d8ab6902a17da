#include "instep/graph/trace.h"

#include <algorithm>

namespace instep::graph {
namespace {

// Of its most calls, so many may form one chain.
constexpr size_t kCallsForALink = 5;
constexpr int64_t kMostDeadBytes = int64_t{256} << 20U;

template <class T>
void push(std::vector<std::byte>& buffer, const Number& number) {
  const T value = std::visit([](auto held) { return static_cast<T>(held); }, number);
  const auto bytes = std::as_bytes(std::span(&value, 1));
  buffer.insert(buffer.end(), bytes.begin(), bytes.end());
}

void push(Step& step, hlo::DType dtype, const Number& number) {
  const size_t buffer = number_buffer_of(dtype);
  if (dtype == hlo::DType::kF32) return push<float>(step.numbers[buffer], number);
  if (dtype == hlo::DType::kF64) return push<double>(step.numbers[buffer], number);
  push<int64_t>(step.numbers[buffer], number);
}

}  // namespace

std::span<const ValuePtr> Trace::append(const FragmentPtr& fragment,
                                        std::span<const ValuePtr> arrays,
                                        std::span<const Number> numbers, Line line,
                                        const Lineage& lineage) {
  if (nodes_.empty()) start_ = std::chrono::steady_clock::now();
  const size_t first_operand = operands_.size();
  int depth = 1;
  for (const ValuePtr& array : arrays) {
    const int slot = operands_.emplace_back(slot_of(array));
    depth = std::max(depth, slots_[slot].depth + 1);
  }
  nodes_.push_back({.fragment = fragment,
                    .first_operand = first_operand,
                    .first_number = numbers_.size(),
                    .first_result = values_.size(),
                    .line = line});
  numbers_.insert(numbers_.end(), numbers.begin(), numbers.end());
  for (const hlo::Type& type : fragment->results) {
    values_.push_back(std::make_shared<Value>(
        Value{.type = type, .slot = static_cast<int>(values_.size()), .lineage = lineage}));
    slots_.push_back({.is_input = false, .depth = depth});
    result_bytes_ += type.bytes();
  }
  has_effects_ |= fragment->has_effect;
  is_full_ |= nodes_.size() >= most_calls_ || depth * kCallsForALink >= most_calls_;
  if (unweighed_input_bytes_ > kMostDeadBytes / 4) {
    unweighed_input_bytes_ = 0;
    is_full_ |= dead_input_bytes() > kMostDeadBytes;
  }
  return std::span(values_).subspan(nodes_.back().first_result);
}

int Trace::slot_of(const ValuePtr& value) {
  if (value->slot < 0) {
    value->slot = static_cast<int>(values_.size());
    values_.push_back(value);
    slots_.push_back({.is_input = true});
    unweighed_input_bytes_ += value->type.bytes();
  }
  return value->slot;
}

void Trace::overwrite(const ValuePtr& previous, const ValuePtr& result) {
  if (previous->slot < 0 || result->outcome) return;
  Slot& slot = slots_[previous->slot];
  if (slot.is_input) slot.ancestor = previous->slot;
  if (slot.ancestor >= 0) slots_[result->slot].ancestor = slot.ancestor;
}

int64_t Trace::dead_input_bytes() const {
  int64_t bytes = 0;
  for (size_t slot = 0; slot < slots_.size(); ++slot) {
    const bool is_dead = slots_[slot].is_input && slots_[slot].ancestor < 0 && !is_held(slot);
    if (is_dead) bytes += values_[slot]->type.bytes();
  }
  return bytes;
}

std::span<const int> Trace::operands_of(size_t node) const {
  const size_t end = node + 1 < nodes_.size() ? nodes_[node + 1].first_operand : operands_.size();
  return std::span(operands_).first(end).subspan(nodes_[node].first_operand);
}

std::vector<size_t> Trace::needed_nodes(std::vector<bool>& needed_slots) const {
  std::vector<size_t> needed;
  for (size_t index = nodes_.size(); index-- > 0;) {
    const Node& node = nodes_[index];
    // Eager PyTorch would raise even if the result is dropped, and its gradients may be wanted.
    bool is_needed = node.fragment->has_effect || !node.fragment->checks.empty();
    for (size_t i = 0; i < node.fragment->results.size(); ++i) {
      is_needed = is_needed || needed_slots[node.first_result + i];
    }
    if (!is_needed) continue;
    needed.push_back(index);
    for (const int slot : operands_of(index)) needed_slots[slot] = true;
  }
  std::ranges::reverse(needed);
  return needed;
}

void Trace::pack_numbers(const Node& node, Step& step) const {
  size_t next = node.first_number;
  for (const auto& [kind, type] : node.fragment->parameters) {
    if (kind != Parameter::Kind::kNumber && kind != Parameter::Kind::kHiddenZero) continue;
    if (is_float(type.dtype) && step.numbers[number_buffer_of(type.dtype)].empty()) {
      push(step, type.dtype, 0.0);
    }
    if (kind == Parameter::Kind::kNumber) push(step, type.dtype, numbers_[next++]);
  }
}

Step Trace::cut() {
  // Another thread may drop a tensor at any time, so ask once.
  std::vector<bool> held(values_.size());
  std::vector<bool> needed_slots(values_.size());
  for (size_t slot = 0; slot < values_.size(); ++slot) {
    held[slot] = is_held(slot);
    needed_slots[slot] = held[slot] && !slots_[slot].is_input;
  }
  const std::vector<size_t> needed = needed_nodes(needed_slots);

  Step step{.is_sure = !has_doubts_};
  Program program;
  std::vector<int> array_of(values_.size(), -1);
  int arrays = 0;
  for (const size_t index : needed) {
    for (const int slot : operands_of(index)) {
      if (!slots_[slot].is_input || array_of[slot] >= 0) continue;
      array_of[slot] = arrays++;
      program.inputs.push_back(values_[slot]->type);
      step.inputs.push_back(values_[slot]->outcome);
    }
  }

  std::vector<bool> donated(values_.size());
  const auto add_output = [&](size_t slot) {
    const int ancestor = slots_[slot].ancestor;
    const bool is_alike = ancestor >= 0 && values_[ancestor]->type == values_[slot]->type;
    const int input = is_alike ? array_of[ancestor] : -1;
    const bool takes_over = input >= 0 && !held[ancestor] && !donated[ancestor];
    if (takes_over) donated[ancestor] = true;
    if (!takes_over) program.new_output_bytes += values_[slot]->type.bytes();
    program.outputs.push_back({.array = array_of[slot], .donor = takes_over ? input : -1});
    step.ancestors.push_back(input);
    values_[slot]->outcome = step.outputs.emplace_back(std::make_shared<Outcome>());
  };
  for (const size_t index : needed) {
    const Node& node = nodes_[index];
    program.add(node.fragment, node.line);
    if (index < backward_end_) program.backward_end = program.calls.size();
    for (const int slot : operands_of(index)) program.wiring.push_back(array_of[slot]);
    pack_numbers(node, step);
    for (size_t i = 0; i < node.fragment->results.size(); ++i) {
      const size_t slot = node.first_result + i;
      array_of[slot] = arrays++;
      if (held[slot]) add_output(slot);
    }
  }

  for (size_t i = 0; i < kNumberDTypes.size(); ++i) {
    program.number_counts[i] = std::ssize(step.numbers[i]) / byte_size(kNumberDTypes[i]);
  }
  step.program = std::make_shared<const Program>(std::move(program));
  clear();
  return step;
}

// Keeps the vectors' memory, which the next step will need.
void Trace::clear() {
  for (const ValuePtr& value : values_) value->slot = -1;
  nodes_.clear();
  operands_.clear();
  numbers_.clear();
  values_.clear();
  slots_.clear();
  unweighed_input_bytes_ = result_bytes_ = 0;
  backward_end_ = 0;
  has_effects_ = has_doubts_ = is_full_ = false;
}

}  // namespace instep::graph
