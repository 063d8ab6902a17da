#include "instep/device/registration.h"

#include <algorithm>
#include <map>

#include "instep/device/fallback.h"
#include "instep/device/forms.h"
#include "instep/device/ivalues.h"

namespace instep::device {
namespace {

using c10::Argument;
using c10::OperatorHandle;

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

bool run_by_parts(const OperatorHandle& handle, torch::jit::Stack& stack) {
  if (!Part::is_in_use) return false;
  std::shared_ptr<const Part> part;
  for_each_tensor(std::span(stack).last(handle.schema().arguments().size()),
                  [&](const at::Tensor& x) { part = part ? part : part_of(x); });
  return part && part->run(handle, stack);
}

class Registrar {
 public:
  Registrar() {
    for (const c10::OperatorName& name : dispatcher_.getAllOpNames()) {
      if (const auto op = dispatcher_.findSchema(name)) overloads_.emplace(name.name, *op);
    }
  }

  void add(const std::string& name, const lower::Lowering& lowering) {
    const OperatorHandle op = find(name);
    add_kernel(op, lowered_kernel(op, lowering));
  }

  // Without a lowering, the in-place form is the functional one and a copy.
  void add_other_forms(const std::string& name, const lower::Lowering* lowering) {
    const OperatorHandle op = find(name);
    const c10::FunctionSchema& schema = op.schema();
    for (auto [in_place, end] = overloads_.equal_range(schema.name() + "_"); in_place != end;
         ++in_place) {
      if (have_same_types(in_place->second.schema().arguments(), schema.arguments())) {
        add_kernel(in_place->second,
                   lowering ? lowered_kernel(op, *lowering) : in_place_kernel(op));
      }
    }
    for (auto [out, end] = overloads_.equal_range(schema.name()); out != end; ++out) {
      if (is_out_form(out->second.schema(), schema)) add_kernel(out->second, out_kernel(op));
    }
  }

 private:
  OperatorHandle find(const std::string& name) const {
    const size_t dot = name.find('.');
    const std::string overload = dot == std::string::npos ? "" : name.substr(dot + 1);
    return dispatcher_.findSchemaOrThrow(name.substr(0, dot).c_str(), overload.c_str());
  }

  void add_kernel(const OperatorHandle& op, c10::BoxedKernel kernel) {
    // A kernel here would hide the formula from which autograd differentiates such an op. If the
    // CPU has one too, autograd does without.
    if (op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
        !op.hasKernelForDispatchKey(c10::DispatchKey::CPU)) {
      return;
    }
    if (op.hasKernelForDispatchKey(c10::DispatchKey::XLA)) return;
    static auto* registrations = new std::vector<c10::RegistrationHandleRAII>;
    registrations->push_back(
        dispatcher_.registerImpl(op.operator_name(), c10::DispatchKey::XLA,
                                 c10::KernelFunction::makeFromBoxedKernel(std::move(kernel)),
                                 std::nullopt, nullptr, "Instep"));
  }

  c10::Dispatcher& dispatcher_ = c10::Dispatcher::singleton();
  std::multimap<std::string, OperatorHandle> overloads_;
};

}  // namespace

void run(Op& op, const OperatorHandle& handle, torch::jit::Stack& stack) {
  if (run_by_parts(handle, stack)) return;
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
  for (const auto& [name, lowering] : lower::lowerings())
    registrar.add_other_forms(name, &lowering);
}

void register_other_forms(const std::vector<std::string>& names) {
  Registrar registrar;
  for (const std::string& name : names) registrar.add_other_forms(name, nullptr);
}

}  // namespace instep::device
