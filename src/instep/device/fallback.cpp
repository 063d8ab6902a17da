#include "instep/device/fallback.h"

#include <algorithm>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include "instep/device/complex.h"
#include "instep/device/copy.h"
#include "instep/device/generator.h"
#include "instep/device/ivalues.h"
#include "instep/device/storage.h"
#include "instep/device/transfer.h"
#include "instep/lower/arguments.h"

namespace instep::device {
namespace {

using c10::IValue;
using torch::jit::Stack;

// Few of those who meet this op have called it by name.
constexpr const char* kMaskAdvice =
    " Indexing by a mask, as in x[x > 0], calls it. torch.where(x > 0, x, 0) keeps the shape, and "
    "stays on the device.";

Device& device_of(std::span<const IValue> arguments) {
  c10::DeviceIndex index = -1;
  for (const IValue& value : arguments) {
    if (value.isDevice() && value.toDevice().is_xla()) index = value.toDevice().index();
  }
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    if (tensor.is_xla()) index = tensor.device().index();
  });
  return Device::at(index);
}

// Batch norm updates its running statistics, though its schema does not say so.
bool may_write(const c10::Argument& argument) {
  return lower::is_written(argument) || argument.name().starts_with("running_");
}

void allow_resizing(c10::StorageImpl& storage) {
  storage.set_allocator(c10::GetCPUAllocator());
  storage.set_resizable(true);
}

// One op's trip to the CPU.
class Visit {
 public:
  explicit Visit(Device& device) : device_(device) {}

  IValue bring(const IValue& value, const c10::Argument& argument) {
    if (value.isDevice()) return c10::Device(c10::kCPU);
    if (argument.name() == "generator") {
      const auto generator = value.toOptional<at::Generator>();
      return at::detail::createCPUGenerator(draw(generator, device_.id().index()).key);
    }
    return map_tensors(value, [&](const at::Tensor& tensor) {
      const bool is_number = tensor.is_cpu() && tensor.dim() == 0 && !may_write(argument);
      const bool is_index = tensor.is_cpu() && value.isOptionalTensorList();
      if (is_number || is_index) return tensor;
      TORCH_CHECK(tensor.device() == device_.id(),
                  "Expected all tensors to be on the same device, but found at least two devices, ",
                  device_.id(), " and ", tensor.device(), "! Move `", argument.name(),
                  "` with .to(instep.device()).");
      // An op may treat a tensor that it gets twice as a special case.
      auto known =
          std::ranges::find_if(copies_, [&](const Copy& c) { return c.original.is_same(tensor); });
      if (known == copies_.end()) known = copies_.insert(known, {tensor, to_cpu(tensor)});
      known->is_written |= may_write(argument);
      if (known->is_written) allow_resizing(*known->on_cpu.storage().unsafeGetStorageImpl());
      return known->on_cpu;
    });
  }

  void write_back() const {
    for (const Copy& each : copies_) {
      if (!each.is_written) continue;
      if (each.original.sizes() != each.on_cpu.sizes()) {
        each.original.resize_({0});  // The CPU has already warned of the resizing.
        resize_output(each.original, each.on_cpu);
      }
      copy(without_repeats(each.original), without_repeats(each.on_cpu));
    }
  }

  IValue take_home(const IValue& result) const {
    return map_tensors(result, [&](const at::Tensor& tensor) {
      for (const Copy& each : copies_) {
        if (each.is_written && each.on_cpu.is_same(tensor)) return each.original;
      }
      return tensor.to(device_.id());
    });
  }

 private:
  struct Copy {
    at::Tensor original;
    at::Tensor on_cpu;
    bool is_written = false;
  };

  static at::Tensor without_repeats(at::Tensor tensor) {
    for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
      if (tensor.stride(dim) == 0 && tensor.size(dim) > 1) tensor = tensor.narrow(dim, 0, 1);
    }
    return tensor;
  }

  Device& device_;
  std::vector<Copy> copies_;
};

void unlowered_op(const c10::OperatorHandle& op, Stack* stack) {
  // These kernels are written in other ops. PyTorch keeps them from XLA only because they use
  // views.
  constexpr auto kWithViews = c10::DispatchKey::CompositeExplicitAutogradNonFunctional;
  if (op.hasKernelForDispatchKey(kWithViews) &&
      !op.hasKernelForDispatchKey(c10::DispatchKey::CPU)) {
    return op.callBoxedForDispatchKey(kWithViews, *stack);
  }
  fall_back(op, stack);
}

}  // namespace

void run_on_cpu(const c10::OperatorHandle& op, Stack& stack) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const c10::FunctionSchema& schema = op.schema();
  const auto arguments = std::span(stack).last(schema.arguments().size());
  Visit visit(device_of(arguments));
  Stack on_cpu;
  for (size_t i = 0; i < arguments.size(); ++i) {
    on_cpu.push_back(visit.bring(arguments[i], schema.arguments()[i]));
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &on_cpu);
  visit.write_back();
  torch::jit::drop(stack, arguments.size());
  for (const IValue& result : on_cpu) stack.push_back(visit.take_home(result));
}

void fall_back(const c10::OperatorHandle& op, Stack* stack) {
  if (run_on_real_parts(op, *stack)) return;
  const c10::FunctionSchema& schema = op.schema();
  const auto arguments = std::span(*stack).last(schema.arguments().size());
  Device& device = device_of(arguments);
  bool is_free = !schema.returns().empty();
  for_each_tensor(arguments, [&](const at::Tensor& x) { is_free &= !x.is_xla() || is_on_host(x); });
  run_on_cpu(op, *stack);
  for_each_tensor(std::span(*stack).last(schema.returns().size()), [&](const at::Tensor& x) {
    is_free &= c10::isIntegralType(x.scalar_type(), /*includeBool=*/true) && is_on_host(x);
  });
  if (is_free) return;
  const std::string name = c10::toString(schema.operator_name());
  if (device.count_fallback(name)) {
    TORCH_WARN(
        name, " at ", *host().user_line(),
        " ran on the CPU, because the xla device cannot compile it for these arguments. That "
        "ends the step and copies its tensors; instep.metrics()[\"fallbacks\"] counts how often.",
        name == "aten::nonzero" ? kMaskAdvice : "");
  }
}

TORCH_LIBRARY_IMPL(_, XLA, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&unlowered_op>());
}

}  // namespace instep::device
