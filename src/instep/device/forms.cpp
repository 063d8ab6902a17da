#include "instep/device/forms.h"

#include <algorithm>

#include <ATen/MemoryOverlap.h>

#include "instep/device/copy.h"
#include "instep/device/fallback.h"
#include "instep/device/history.h"
#include "instep/device/indices.h"
#include "instep/device/ivalues.h"
#include "instep/device/registration.h"

namespace instep::device {
namespace {

using c10::IValue;
using c10::OperatorHandle;
using torch::jit::Stack;

std::span<IValue> arguments_of(const OperatorHandle& handle, Stack& stack) {
  return std::span(stack).last(handle.schema().arguments().size());
}

bool is_on_device(const IValue& x) { return x.isTensor() && x.toTensor().is_xla(); }

// Raises if an input shares only some of its elements with an output.
bool writes_over_input(std::span<const IValue> inputs, std::span<const IValue> outs) {
  bool found = false;
  for_each_tensor(outs, [&](const at::Tensor& out) {
    for_each_tensor(inputs, [&](const at::Tensor& input) {
      at::assert_no_partial_overlap(out, input);
      found |= at::get_overlap_status(out, input) == at::MemOverlapStatus::Full;
    });
  });
  return found;
}

// An op that writes to lists runs once for each position, so equal shapes share a fragment.
void run_for_each(Op& op, const OperatorHandle& handle, Stack& stack) {
  const auto arguments = arguments_of(handle, stack);
  const size_t count = arguments[0].toListRef().size();
  const auto is_in_use = [](const IValue& x) { return x.isList() && !x.toListRef().empty(); };
  for (const IValue& argument : arguments) {
    if (is_in_use(argument) && argument.toListRef().size() != count) {
      return fall_back(handle, &stack);
    }
  }
  for (size_t i = 0; i < count; ++i) {
    Stack one(arguments.begin(), arguments.end());
    for (IValue& argument : one) {
      if (is_in_use(argument)) argument = c10::List<at::Tensor>{argument.toListRef()[i].toTensor()};
    }
    run(op, handle, one);
  }
  torch::jit::drop(stack, arguments.size());
}

void run_with_indices(Op& op, const OperatorHandle& handle, Stack& stack) {
  prepare_indices(arguments_of(handle, stack));
  run(op, handle, stack);
}

using Runner = void (*)(Op&, const OperatorHandle&, Stack&);

Runner runner_for(const c10::FunctionSchema& schema) {
  const auto has = [&](size_t i, const c10::TypePtr& type) {
    return i < schema.arguments().size() && *schema.arguments()[i].type() == *type;
  };
  if (schema.name() == "aten::cat") return run_cat;
  if (schema.returns().empty() && has(0, c10::ListType::ofTensors())) return run_for_each;
  return has(1, c10::ListType::ofOptionalTensors()) ? run_with_indices : run;
}

class LoweredKernel final : public c10::OperatorKernel {
 public:
  LoweredKernel(const lower::Lowering& lowering, Runner runner) : op_(lowering), run_(runner) {}

  void operator()(const OperatorHandle& handle, c10::DispatchKeySet /*keys*/, Stack* stack) {
    run_(op_, handle, *stack);
  }

 private:
  Op op_;
  Runner run_;
};

class CopyingKernel final : public c10::OperatorKernel {
 public:
  CopyingKernel(OperatorHandle functional, bool is_in_place)
      : functional_(std::move(functional)),
        is_in_place_(is_in_place),
        is_pointwise_(functional_.hasTag(at::Tag::pointwise)) {}

  void operator()(const OperatorHandle& handle, c10::DispatchKeySet /*keys*/, Stack* stack) {
    const size_t count = functional_.schema().returns().size();
    const auto arguments = arguments_of(handle, *stack);
    const auto outs = is_in_place_ ? arguments.first(count) : arguments.last(count);
    const auto inputs = arguments.first(functional_.schema().arguments().size());
    if (!std::ranges::all_of(outs, is_on_device)) return fall_back(handle, stack);

    Stack results(inputs.begin(), inputs.end());
    functional_.callBoxedForDispatchKey(c10::DispatchKey::XLA, results);
    for (size_t i = 0; i < count; ++i) {
      if (!fits(results[i].toTensor(), outs[i].toTensor())) return fall_back(handle, stack);
    }
    for (size_t i = 0; i < count; ++i) {
      at::assert_no_internal_overlap(outs[i].toTensor());
      resize_output(outs[i].toTensor(), results[i].toTensor());
    }
    // Whether such an op may write over its input is for eager PyTorch to say.
    if (writes_over_input(inputs, outs) && !is_in_place_ && !is_pointwise_)
      return fall_back(handle, stack);
    for (size_t i = 0; i < count; ++i) {
      copy(outs[i].toTensor(), results[i].toTensor());
      results[i] = outs[i];
    }
    torch::jit::drop(*stack, arguments.size());
    stack->insert(stack->end(), results.begin(), results.end());
  }

 private:
  bool fits(const at::Tensor& result, const at::Tensor& out) const {
    if (!result.defined() || (is_in_place_ && result.sizes() != out.sizes())) return false;
    return result.scalar_type() == out.scalar_type() ||
           (is_pointwise_ && c10::canCast(result.scalar_type(), out.scalar_type()));
  }

  OperatorHandle functional_;
  bool is_in_place_;
  bool is_pointwise_;
};

}  // namespace

c10::BoxedKernel lowered_kernel(const OperatorHandle& op, const lower::Lowering& lowering) {
  return c10::BoxedKernel::makeFromFunctor(
      std::make_unique<LoweredKernel>(lowering, runner_for(op.schema())));
}

c10::BoxedKernel out_kernel(const OperatorHandle& functional) {
  return c10::BoxedKernel::makeFromFunctor(std::make_unique<CopyingKernel>(functional, false));
}

c10::BoxedKernel in_place_kernel(const OperatorHandle& functional) {
  return c10::BoxedKernel::makeFromFunctor(std::make_unique<CopyingKernel>(functional, true));
}

}  // namespace instep::device
