#include "instep/device/registration.h"

#include <algorithm>
#include <map>

#include <ATen/MemoryOverlap.h>
#include <torch/library.h>

#include "instep/device/copy.h"
#include "instep/device/fallback.h"

namespace instep::device {
namespace {

using c10::Argument;
using c10::OperatorHandle;
using torch::jit::Stack;

class LoweredKernel final : public c10::OperatorKernel {
 public:
  explicit LoweredKernel(std::shared_ptr<Op> op) : op_(std::move(op)) {}

  void operator()(const OperatorHandle& handle, c10::DispatchKeySet /*keys*/, Stack* stack) {
    move_indices_to_device(handle.schema(), *stack);
    run(*op_, handle, *stack);
  }

 private:
  // x[indices] takes indices from the CPU on any device.
  static void move_indices_to_device(const c10::FunctionSchema& schema, Stack& stack) {
    const auto arguments = std::span(stack).last(schema.arguments().size());
    if (arguments.size() < 2 || !arguments[1].isOptionalTensorList()) return;
    const at::Tensor& self = arguments[0].toTensor();
    c10::List<std::optional<at::Tensor>> indices;
    for (const c10::IValue& index : arguments[1].toListRef()) {
      const bool is_given = index.isTensor() && index.toTensor().defined();
      indices.push_back(is_given ? std::optional(index.toTensor().to(self.device()))
                                 : std::nullopt);
    }
    arguments[1] = indices;
  }

  std::shared_ptr<Op> op_;
};

// An out= form is the functional one and a copy, which is free when it covers the whole storage.
class OutKernel final : public c10::OperatorKernel {
 public:
  OutKernel(OperatorHandle functional, bool may_cast)
      : functional_(std::move(functional)), may_cast_(may_cast) {}

  void operator()(const OperatorHandle& handle, c10::DispatchKeySet /*keys*/, Stack* stack) {
    const size_t count = functional_.schema().returns().size();
    const auto arguments = std::span(*stack).last(handle.schema().arguments().size());
    const auto outs = arguments.last(count);
    const auto is_on_device = [](const c10::IValue& x) {
      return x.isTensor() && x.toTensor().is_xla();
    };
    const auto inputs = arguments.first(arguments.size() - count);
    if (!std::ranges::all_of(outs, is_on_device)) return fall_back(handle, stack);

    Stack results(inputs.begin(), inputs.end());
    functional_.callBoxedForDispatchKey(c10::DispatchKey::XLA, results);
    for (size_t i = 0; i < count; ++i) {
      const c10::ScalarType from = results[i].toTensor().scalar_type();
      const c10::ScalarType to = outs[i].toTensor().scalar_type();
      if (from != to && !(may_cast_ && c10::canCast(from, to))) return fall_back(handle, stack);
    }
    for (size_t i = 0; i < count; ++i) {
      const at::Tensor& out = outs[i].toTensor();
      at::assert_no_internal_overlap(out);
      for (const c10::IValue& input : inputs) {
        if (is_on_device(input)) at::assert_no_partial_overlap(out, input.toTensor());
      }
      resize_output(out, results[i].toTensor());
      copy(out, results[i].toTensor());
      results[i] = out;
    }
    torch::jit::drop(*stack, arguments.size());
    stack->insert(stack->end(), results.begin(), results.end());
  }

 private:
  OperatorHandle functional_;
  bool may_cast_;
};

bool have_same_types(std::span<const Argument> a, std::span<const Argument> b) {
  return std::ranges::equal(
      a, b, [](const Argument& x, const Argument& y) { return *x.real_type() == *y.real_type(); });
}

bool is_out_form(const c10::FunctionSchema& candidate, const c10::FunctionSchema& functional) {
  const std::span arguments(candidate.arguments());
  const size_t outs = functional.returns().size();
  const auto is_tensor_out = [](const Argument& x) {
    return x.is_out() && x.type()->kind() == c10::TypeKind::TensorType;
  };
  return outs > 0 && arguments.size() == functional.arguments().size() + outs &&
         std::ranges::all_of(arguments.last(outs), is_tensor_out) &&
         have_same_types(arguments.first(arguments.size() - outs), functional.arguments());
}

class Registrar {
 public:
  Registrar() {
    for (const c10::OperatorName& name : dispatcher_.getAllOpNames()) {
      if (const auto op = dispatcher_.findSchema(name)) overloads_.emplace(name.name, *op);
    }
  }

  void add(const std::string& name, const lower::Lowering& lowering) {
    add_kernel(find(name), std::make_unique<LoweredKernel>(std::make_shared<Op>(lowering)));
  }

  void add_other_forms(const std::string& name, const lower::Lowering& lowering) {
    const OperatorHandle op = find(name);
    const c10::FunctionSchema& schema = op.schema();
    for (auto [in_place, end] = overloads_.equal_range(schema.name() + "_"); in_place != end;
         ++in_place) {
      if (have_same_types(in_place->second.schema().arguments(), schema.arguments())) {
        add_kernel(in_place->second,
                   std::make_unique<LoweredKernel>(std::make_shared<Op>(lowering)));
      }
    }
    for (auto [out, end] = overloads_.equal_range(schema.name()); out != end; ++out) {
      if (is_out_form(out->second.schema(), schema)) {
        add_kernel(out->second, std::make_unique<OutKernel>(op, op.hasTag(at::Tag::pointwise)));
      }
    }
  }

 private:
  OperatorHandle find(const std::string& name) const {
    const size_t dot = name.find('.');
    const std::string overload = dot == std::string::npos ? "" : name.substr(dot + 1);
    return dispatcher_.findSchemaOrThrow(name.substr(0, dot).c_str(), overload.c_str());
  }

  template <class Kernel>
  void add_kernel(const OperatorHandle& op, std::unique_ptr<Kernel> kernel) {
    // A kernel here would hide the formula from which autograd differentiates such an op.
    if (op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)) return;
    if (op.hasKernelForDispatchKey(c10::DispatchKey::XLA)) return;
    static auto* registrations = new std::vector<c10::RegistrationHandleRAII>;
    registrations->push_back(
        dispatcher_.registerImpl(op.operator_name(), c10::DispatchKey::XLA,
                                 c10::KernelFunction::makeFromBoxedKernel(
                                     c10::BoxedKernel::makeFromFunctor(std::move(kernel))),
                                 std::nullopt, nullptr, "Instep"));
  }

  c10::Dispatcher& dispatcher_ = c10::Dispatcher::singleton();
  std::multimap<std::string, OperatorHandle> overloads_;
};

}  // namespace

void run(Op& op, const OperatorHandle& handle, Stack& stack) {
  switch (op.record(handle.schema(), stack)) {
    case Op::Result::kRecorded:
      return;
    case Op::Result::kBetterOnHost:
      return run_on_cpu(handle, stack);
    case Op::Result::kRefused:
      return fall_back(handle, &stack);
  }
}

void register_lowerings() {
  Registrar registrar;
  // A form that has a lowering of its own keeps it.
  for (const auto& [name, lowering] : lower::lowerings()) registrar.add(name, lowering);
  for (const auto& [name, lowering] : lower::lowerings()) registrar.add_other_forms(name, lowering);
}

}  // namespace instep::device
