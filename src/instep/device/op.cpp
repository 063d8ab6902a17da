#include "instep/device/op.h"

#include <algorithm>

#include <ATen/MemoryOverlap.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/function.h>

#include "instep/advice/advisor.h"
#include "instep/advice/dump.h"
#include "instep/device/backward.h"
#include "instep/device/block.h"
#include "instep/device/descent.h"
#include "instep/device/generator.h"
#include "instep/lower/view.h"

namespace instep::device {
namespace {

using lower::Arguments;
using lower::Plan;

// A loop over ever new shapes must not hold memory for ever. So time is counted in the plans that
// all ops make, at about 8 KB each, and those that have not been used in two eras are dropped.
constexpr int64_t kPlansInAnEra = 4096;
std::atomic<int64_t> plans_made = 0;

// Splitting a tensor gives a few fixed offsets, and a model has a few fixed shifts. More, or a new
// one in a later step, means that it is a variable of the user's.
constexpr size_t kMostFixedValues = 8;

// Below this, a program of its own costs a checkpoint more than its memory is worth.
constexpr int64_t kBytesWorthRecomputing = int64_t{1} << 20U;

Device& device_of(const Arguments& arguments, std::span<Storage* const> storages) {
  if (storages.empty()) {
    const auto named = std::ranges::find_if(arguments.values, &c10::IValue::isDevice);
    return named == arguments.values.end() ? Device::current()
                                           : Device::at(named->toDevice().index());
  }
  Device& device = storages[0]->device();
  for (const Storage* storage : storages) {
    TORCH_CHECK(&storage->device() == &device,
                "Expected all tensors to be on the same device, but found at least two devices, ",
                device.id(), " and ", storage->device().id(), "!");
  }
  return device;
}

bool is_parameter(const at::Tensor* tensor) {
  return tensor->requires_grad() &&
         (tensor->is_view() ? tensor->_base().is_leaf() : tensor->is_leaf());
}

// A forward pass that follows a backward pass is the next micro-batch of an accumulation. Ending
// the step there keeps the memory and the program those of one.
bool starts_micro_batch(const Arguments& arguments, Device& device, int64_t step) {
  if (is_in_backward()) {
    if (!c10::GradMode::is_enabled()) device.backward_step = step;
    return false;
  }
  return device.backward_step == step && c10::GradMode::is_enabled() &&
         std::ranges::any_of(arguments.tensors, is_parameter);
}

// A forward pass inside a backward pass is a checkpoint's second. In one program with the first,
// XLA would see that they are the same, and keep the activations after all.
bool starts_recomputation(Device& device, runtime::Executor::Recording& recording) {
  if (!is_in_backward() || !c10::GradMode::is_enabled()) return false;
  const auto node = torch::autograd::get_current_node();
  const int64_t number = node ? static_cast<int64_t>(node->sequence_nr()) : -1;
  // Under create_graph, no op counts as a backward pass's.
  return std::exchange(device.recomputing_node, number) != number &&
         device.backward_step == recording.step_count() &&
         recording.trace().result_bytes() >= kBytesWorthRecomputing;
}

// An optimizer's first state comes from the host, which makes its first step the same program as
// the rest, and halves the time to compile.
bool fills_new_state(const Arguments& arguments, std::span<Storage* const> storages) {
  const std::string& name = arguments.schema.name();
  return (name == "aten::zero_" || name == "aten::fill_") && storages.size() == 1 &&
         !storages[0]->content();
}

// Eager PyTorch refuses writes whose result would depend on the order of its loop.
void check_overlaps(const Plan& plan, const Arguments& arguments) {
  if (plan.written.empty()) return;
  const std::string& name = arguments.schema.name();
  if (name == "aten::fill_" || name == "aten::zero_") return;
  for (const int written : plan.written) {
    const at::Tensor& destination = *arguments.tensors[written];
    at::assert_no_internal_overlap(destination);
    for (const at::Tensor* other : arguments.tensors)
      at::assert_no_partial_overlap(destination, *other);
  }
}

bool numbers_fit(const Plan& plan, const Arguments& arguments) {
  return std::ranges::all_of(plan.numbers, [&](const Plan::NumberSource& source) {
    return source.kind != Plan::NumberSource::Kind::kArgument ||
           source.range.admits(arguments.numbers[source.index].toDouble());
  });
}

graph::Number number_from(const Plan::NumberSource& source, const Arguments& arguments,
                          const Draw& drawn) {
  switch (source.kind) {
    case Plan::NumberSource::Kind::kOffset:
      return arguments.tensors[source.index]->storage_offset();
    case Plan::NumberSource::Kind::kRandomKey:
      return static_cast<int64_t>(drawn.key);
    case Plan::NumberSource::Kind::kRandomCounter:
      return static_cast<int64_t>(drawn.counter);
    case Plan::NumberSource::Kind::kArgument:
      break;
  }
  const c10::Scalar& number = arguments.numbers[source.index];
  if (number.isFloatingPoint()) return number.toDouble();
  return number.type() == c10::kUInt64 ? static_cast<int64_t>(number.toUInt64()) : number.toLong();
}

using Outputs = c10::SmallVector<at::Tensor, 3>;

// Returns whether that leaves nothing for the device to find.
bool check_bounds(const Plan& plan, const Arguments& arguments, std::span<Storage* const> storages,
                  Line line) {
  size_t passed = 0;
  for (const auto& [tensor, bounds] : plan.bounds) {
    if (check_on_host(bounds, TensorView::of(*arguments.tensors[tensor]), *storages[tensor],
                      arguments.schema.name(), line)) {
      ++passed;
    }
  }
  return !plan.fragment || passed == plan.fragment->checks.size();
}

bool fills_replicated(const Plan& plan, std::span<Storage* const> storages) {
  return std::ranges::any_of(plan.written,
                             [&](int i) { return storages[i]->is_replicated.load(); });
}

Outputs append(const std::shared_ptr<const Plan>& shared_plan, const Arguments& arguments,
               std::span<Storage* const> storages, Device& device, graph::Trace& trace, Line line) {
  const Plan& plan = *shared_plan;
  std::span<const graph::ValuePtr> results;
  if (plan.fragment) {
    c10::SmallVector<graph::ValuePtr, 6> arrays;
    for (const int tensor : plan.arrays) {
      device.executor().check(*arrays.emplace_back(storages[tensor]->value()));
    }
    const Draw drawn = plan.is_random ? draw(arguments.generator, device.id().index(),
                                             fills_replicated(plan, storages))
                                      : Draw{};
    c10::SmallVector<graph::Number, 4> numbers;
    for (const auto& source : plan.numbers)
      numbers.push_back(number_from(source, arguments, drawn));
    results = trace.append(plan.fragment, arrays, numbers, line,
                           plan.descent.of(arrays, is_in_backward()));
    if (is_in_backward_node()) trace.note_backward();
    if (BlockRecorder* recorder = BlockRecorder::current()) {
      recorder->note(shared_plan, arguments, arrays, numbers, results, line);
    }
    device.executor().metrics().recorded_ops.fetch_add(1, std::memory_order_relaxed);
  }
  // A write to a marked storage appends to the trace, which may move its results.
  c10::SmallVector<graph::ValuePtr, 4> kept;
  if (std::ranges::any_of(plan.writes,
                          [&](const auto& x) { return storages[x.tensor]->mark().sharding; })) {
    kept.assign(results.begin(), results.end());
    results = kept;
  }
  for (const Plan::Write& write : plan.writes) {
    storages[write.tensor]->set_value(results[write.result], trace);
  }
  Outputs outputs;
  for (const Plan::Output& output : plan.outputs) {
    at::Tensor& tensor = outputs.emplace_back();
    if (output.kind == Plan::Output::Kind::kArgument) tensor = *arguments.tensors[output.index];
    if (output.kind != Plan::Output::Kind::kNew) continue;
    tensor = make_tensor(device, output.dtype, output.sizes, output.strides);
    if (output.index >= 0) storage_of(tensor).set_value(results[output.index], trace);
  }
  return outputs;
}

void return_outputs(const c10::FunctionSchema& schema, Outputs outputs, torch::jit::Stack& stack) {
  torch::jit::drop(stack, schema.arguments().size());
  const auto& returns = schema.returns();
  if (returns.size() == 1 && returns[0].type()->kind() == c10::TypeKind::ListType) {
    stack.emplace_back(c10::List<at::Tensor>(at::TensorList(outputs)));
    return;
  }
  for (size_t i = 0; i < returns.size(); ++i) stack.emplace_back(std::move(outputs[i]));
}

int first_alias(std::span<Storage* const> storages, size_t tensor) {
  return static_cast<int>(std::ranges::find(storages, storages[tensor]) - storages.begin());
}

}  // namespace

Op::Result Op::record(const c10::FunctionSchema& schema, torch::jit::Stack& stack, Line line) {
  Arguments arguments(schema, lowering_.roles, std::span(stack).last(schema.arguments().size()),
                      has_steady_changed_);
  if (!arguments.is_lowerable) return Result::kRefused;
  Storages storages;
  for (const at::Tensor* tensor : arguments.tensors) storages.push_back(&storage_of(*tensor));
  Device& device = device_of(arguments, storages);
  if (!arguments.steady.empty() &&
      note_steady(arguments.steady, device.executor().record().step_count())) {
    return record(schema, stack, line);
  }
  advice::Advisor& advisor = device.executor().advisor();
  // All ops of a backward pass have the same line, which explains only the partitioner's
  // collectives.
  const auto has_use_for_line = [&] {
    return needs_line_ || advice::is_dumping() ||
           (advisor.wants_lines() &&
            (!is_in_backward() || device.executor().engine().target().is_partitioned()));
  };
  if (!line && has_use_for_line()) line = host().user_line();

  std::optional<Outputs> outputs;
  bool has_launched = false;
  {
    auto recording = device.executor().record();
    const PlanPtr plan = plan_for(arguments, storages, device, recording.step_count());
    if (!plan || !numbers_fit(*plan, arguments)) return Result::kRefused;
    check_overlaps(*plan, arguments);
    const bool is_small_and_exact =
        plan->fragment && plan->exact_bytes && *plan->exact_bytes <= settings().host_bytes;
    const bool suits_host =
        (is_small_and_exact && std::ranges::all_of(storages, &Storage::is_on_host)) ||
        (device.new_state_step == recording.step_count() && fills_new_state(arguments, storages));
    // A block would keep the result, and the next call may have other data.
    if (suits_host && !BlockRecorder::current()) return Result::kBetterOnHost;
    if (plan->fragment && !plan->fragment->checks.empty() && !needs_line_) needs_line_ = true;
    if (line || !has_use_for_line()) {
      const bool is_sure = check_bounds(*plan, arguments, storages, line);
      has_launched = starts_micro_batch(arguments, device, recording.step_count()) ||
                     starts_recomputation(device, recording) || recording.trace().is_full();
      if (has_launched) recording.launch();
      outputs = append(plan, arguments, storages, device, recording.trace(), line);
      if (!is_sure) recording.trace().note_doubt();
    }
  }
  if (!outputs) return record(schema, stack);  // The line cannot be had under the lock.
  return_outputs(schema, *std::move(outputs), stack);
  if (has_launched) device.executor().pace();
  return Result::kRecorded;
}

bool Op::note_steady(const Key& constants, int64_t step) {
  const std::scoped_lock lock(mutex_);
  if (steady_.empty()) first_step_ = step;
  if (steady_.insert(constants).second &&
      (step != first_step_ || steady_.size() > kMostFixedValues))
    has_steady_changed_ = true;
  return has_steady_changed_;
}

Op::PlanPtr Op::plan_for(Arguments& arguments, const Storages& storages, Device& device,
                         int64_t step) {
  Key& key = arguments.signature;
  key.push_back(device.target().lowering_key());
  key.push_back(static_cast<int64_t>(device.precision()));
  for (size_t i = 0; i < storages.size(); ++i) {
    const hlo::Type* content = storages[i]->content();
    key.insert(key.end(), {storages[i]->bytes(), first_alias(storages, i),
                           int64_t{storages[i]->is_exact}, content ? content->rank() : -1});
    if (!content) continue;
    key.push_back(static_cast<int64_t>(content->dtype));
    key.insert(key.end(), content->shape.begin(), content->shape.end());
  }

  const std::scoped_lock lock(mutex_);
  const int64_t era = plans_made.load(std::memory_order_relaxed) / kPlansInAnEra;
  if (std::exchange(era_, era) != era) {
    std::erase_if(families_, [&](const auto& each) { return each.second.last_era < era - 1; });
  }
  const auto [entry, is_new] = families_.try_emplace(std::move(key));
  Family& family = entry->second;
  if (is_new) family = {.first_step = step, .offset_moves = std::vector(storages.size(), false)};
  family.last_era = era;

  const auto offsets_now = [&] {
    Offsets offsets;
    for (size_t i = 0; i < storages.size(); ++i) {
      const at::Tensor& tensor = *arguments.tensors[i];
      offsets.push_back(tensor.storage_offset());
      if (!family.offset_moves[i]) continue;
      const lower::View view(tensor.sizes(), tensor.strides(), tensor.storage_offset(),
                             storages[i]->bytes() / tensor.element_size());
      offsets.back() = view.is_block() ? -1 : -2;
    }
    return offsets;
  };
  Offsets offsets = offsets_now();
  for (const auto& [known, plan] : family.plans) {
    if (known == offsets) return plan;
  }
  if (!family.plans.empty() &&
      (step != family.first_step || family.plans.size() >= kMostFixedValues)) {
    for (size_t i = 0; i < offsets.size(); ++i) {
      if (offsets[i] != family.plans.back().first[i]) family.offset_moves[i] = true;
    }
    offsets = offsets_now();
  }
  return family.plans.emplace_back(offsets, make_plan(arguments, storages, family, device)).second;
}

Op::PlanPtr Op::make_plan(const Arguments& arguments, const Storages& storages,
                          const Family& family, Device& device) const {
  ++plans_made;
  ++device.executor().metrics().lowerings;
  device.executor().advisor().expect_change();
  std::vector<lower::Placement> placements;
  for (size_t i = 0; i < storages.size(); ++i) {
    const hlo::Type* content = storages[i]->content();
    placements.push_back({.content = content ? std::optional(*content) : std::nullopt,
                          .storage_bytes = storages[i]->bytes(),
                          .first_alias = first_alias(storages, i),
                          .offset_moves = family.offset_moves[i],
                          .is_exact = storages[i]->is_exact});
  }
  try {
    lower::Context context(arguments, placements, device.target());
    context.set_precision(device.precision());
    Plan plan = context.finish(lowering_.build(context));
    plan.descent = descent_of(arguments, plan);
    return std::make_shared<const Plan>(std::move(plan));
  } catch (const hlo::RuleError&) {
    return nullptr;
  }
}

}  // namespace instep::device
