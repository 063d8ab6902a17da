#include "instep/device/block.h"

#include <algorithm>

#include "instep/device/backward.h"
#include "instep/device/generator.h"

namespace instep::device {
namespace {

Device& device_of_block(const Block::Tensors& inputs) {
  return inputs.empty() ? Device::current() : storage_of(inputs[0]).device();
}

void draw_anew(const lower::Plan& plan, Device& device, std::span<graph::Number> numbers) {
  using Kind = lower::Plan::NumberSource::Kind;
  const Draw drawn = draw(std::nullopt, device.id().index());
  for (size_t i = 0; i < numbers.size(); ++i) {
    const Kind kind = plan.numbers[i].kind;
    if (kind == Kind::kRandomKey) numbers[i] = static_cast<int64_t>(drawn.key);
    if (kind == Kind::kRandomCounter) numbers[i] = static_cast<int64_t>(drawn.counter);
  }
}

}  // namespace

Key Block::signature_of(const Tensors& inputs) {
  if (std::ranges::any_of(inputs,
                          [](const at::Tensor& x) { return static_cast<bool>(part_of(x)); }))
    return {};
  Device& device = device_of_block(inputs);
  Key key{device.id().index(), device.target().lowering_key(),
          static_cast<int64_t>(device.precision()),
          static_cast<int64_t>(c10::get_default_dtype_as_scalartype())};
  // Inputs that share a storage, or a value, are one operand.
  std::unordered_map<const void*, int64_t> firsts;
  const auto first_with = [&](const void* shared) {
    return firsts.try_emplace(shared, std::ssize(firsts)).first->second;
  };
  const auto recording = device.executor().record();
  for (const at::Tensor& input : inputs) {
    Storage& storage = storage_of(input);
    const graph::ValuePtr& value = storage.value();
    key.insert(key.end(),
               {static_cast<int64_t>(input.scalar_type()), input.dim(), input.storage_offset(),
                input.is_conj() || input.is_neg() ? 1 : 0, storage.bytes(), first_with(&storage),
                first_with(value.get()), value ? value->type.rank() : -1});
    key.insert(key.end(), input.sizes().begin(), input.sizes().end());
    key.insert(key.end(), input.strides().begin(), input.strides().end());
    if (!value) continue;
    key.push_back(static_cast<int64_t>(value->type.dtype));
    key.insert(key.end(), value->type.shape.begin(), value->type.shape.end());
  }
  return key;
}

// Returns whether a step has ended on the way.
bool Block::append_nodes(const Tensors& inputs, std::vector<graph::ValuePtr>& values) const {
  Device& device = device_of_block(inputs);
  runtime::Executor& executor = device.executor();
  auto recording = executor.record();
  for (size_t i = 0; i < inputs.size(); ++i) {
    values[i] = storage_of(inputs[i]).value();
    if (values[i]) executor.check(*values[i]);
  }
  bool is_sure = true;
  for (const Node& node : nodes_) {
    is_sure &= node.bounds.size() == node.plan->fragment->checks.size();
    for (const auto& [input, view, bounds] : node.bounds) {
      is_sure &= check_on_host(bounds, view, storage_of(inputs[input]), node.plan->fragment->op,
                               node.line);
    }
  }
  const bool is_backward = is_in_backward();
  bool has_launched = false;
  c10::SmallVector<graph::ValuePtr, 6> operands;
  c10::SmallVector<graph::Number, 4> numbers;
  for (size_t i = 0; i < nodes_.size(); ++i, operands.clear()) {
    const Node& node = nodes_[i];
    if (recording.trace().is_full()) {
      recording.launch();
      has_launched = true;
    }
    for (const int operand : node.operands) operands.push_back(values[operand]);
    numbers.assign(node.numbers.begin(), node.numbers.end());
    if (node.plan->is_random) draw_anew(*node.plan, device, numbers);
    const auto results = recording.trace().append(node.plan->fragment, operands, numbers, node.line,
                                                  node.plan->descent.of(operands, is_backward));
    if (!is_sure) recording.trace().note_doubt();
    for (size_t r = 0; r < results.size(); ++r) {
      if (last_uses_[node.first_result + r] > i) values[node.first_result + r] = results[r];
    }
    for (const int operand : node.operands) {
      if (last_uses_[operand] == i) values[operand] = nullptr;
    }
  }
  if (is_backward) device.backward_step = recording.step_count();
  if (is_in_backward_node()) recording.trace().note_backward();
  executor.metrics().recorded_ops += std::ssize(nodes_);
  ++executor.metrics().replays;
  return has_launched;
}

Block::Tensors Block::append(const Tensors& inputs) const {
  Device& device = device_of_block(inputs);
  std::vector<graph::ValuePtr> values = registers_;
  const bool has_launched = append_nodes(inputs, values);
  std::vector<c10::Storage> storages;
  {
    auto recording = device.executor().record();
    for (const auto& [bytes, value] : made_) {
      const c10::Storage& storage = storages.emplace_back(make_storage(device, bytes));
      if (value == kNone) continue;
      storage_of(*storage.unsafeGetStorageImpl()).set_value(values[value], recording.trace());
    }
    values.clear();
  }
  Tensors outputs;
  for (const auto& [input, made, is_the_input, view] : outputs_) {
    if (is_the_input) {
      outputs.push_back(inputs[input]);
    } else if (input != kNone && inputs[input].scalar_type() == view.dtype) {
      // A true view shares the count of writes, which autograd checks.
      outputs.push_back(inputs[input].as_strided(view.sizes, view.strides, view.offset));
    } else {
      outputs.push_back(make_tensor(input != kNone ? inputs[input].storage() : storages[made],
                                    view.dtype, view.sizes, view.strides, view.offset));
    }
  }
  if (has_launched) device.executor().pace();
  return outputs;
}

BlockRecorder*& BlockRecorder::current() {
  thread_local BlockRecorder* recorder = nullptr;
  return recorder;
}

BlockRecorder::BlockRecorder(Block::Tensors inputs) : inputs_(std::move(inputs)) {
  const auto recording = device_of_block(inputs_).executor().record();
  for (const at::Tensor& input : inputs_) {
    Storage& storage = storage_of(input);
    last_writes_.push_back(storage.written());
    if (storage.value()) registers_.try_emplace(storage.value(), block_.registers_.size());
    block_.registers_.emplace_back();
  }
  block_.last_uses_.resize(inputs_.size());
  current() = this;
}

void BlockRecorder::give_up() {
  if (current() == this) current() = nullptr;
}

int BlockRecorder::register_of(const graph::ValuePtr& value) {
  const auto [entry, is_new] = registers_.try_emplace(value, block_.registers_.size());
  if (is_new) {  // No input had it and no op made it, so the graph has uploaded it.
    block_.registers_.push_back(value);
    block_.last_uses_.emplace_back();
  }
  block_.last_uses_[entry->second] = block_.nodes_.size();
  return entry->second;
}

int BlockRecorder::input_showing(const at::Tensor& tensor) const {
  auto found = std::ranges::find_if(inputs_, [&](const auto& x) { return x.is_same(tensor); });
  if (found == inputs_.end()) {
    found = std::ranges::find_if(inputs_, [&](const auto& x) { return x.is_alias_of(tensor); });
  }
  return found == inputs_.end() ? Block::kNone : static_cast<int>(found - inputs_.begin());
}

void BlockRecorder::note(std::shared_ptr<const lower::Plan> plan, const lower::Arguments& arguments,
                         std::span<const graph::ValuePtr> operands,
                         std::span<const graph::Number> numbers,
                         std::span<const graph::ValuePtr> results, Line line) {
  if (plan->fragment->has_effect || arguments.generator) return give_up();
  Block::Node node{.numbers = {numbers.begin(), numbers.end()}, .line = line};
  for (const graph::ValuePtr& operand : operands) node.operands.push_back(register_of(operand));
  for (const auto& [tensor, bounds] : plan->bounds) {
    const at::Tensor& indices = *arguments.tensors[tensor];
    const int input = input_showing(indices);
    if (input == Block::kNone) continue;
    node.bounds.push_back({static_cast<size_t>(input), TensorView::of(indices), bounds});
  }
  node.first_result = static_cast<int>(block_.registers_.size());
  for (const graph::ValuePtr& result : results) block_.registers_[register_of(result)] = nullptr;
  node.plan = std::move(plan);
  block_.nodes_.push_back(std::move(node));
}

std::optional<Block> BlockRecorder::finish(const Block::Tensors& outputs) {
  if (current() != this) return std::nullopt;
  give_up();
  const auto recording = device_of_block(inputs_).executor().record();
  for (size_t i = 0; i < inputs_.size(); ++i) {
    if (storage_of(inputs_[i]).written() != last_writes_[i]) return std::nullopt;
  }
  std::unordered_map<const Storage*, int> made;
  for (const at::Tensor& tensor : outputs) {
    if (!tensor.is_xla() || tensor.is_conj() || tensor.is_neg()) return std::nullopt;
    Block::Output& output = block_.outputs_.emplace_back();
    output = {.input = input_showing(tensor), .view = TensorView::of(tensor)};
    if (output.input != Block::kNone) {
      output.is_the_input = tensor.is_same(inputs_[output.input]);
      continue;
    }
    Storage& storage = storage_of(tensor);
    const auto [entry, is_new] = made.try_emplace(&storage, block_.made_.size());
    output.made = entry->second;
    if (!is_new) continue;
    block_.made_.push_back(
        {.bytes = storage.bytes(),
         .value = storage.value() ? register_of(storage.value()) : Block::kNone});
  }
  return std::move(block_);
}

}  // namespace instep::device
