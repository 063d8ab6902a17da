#include "instep/lower/kernel.h"

#include <algorithm>

#include <c10/core/MemoryFormat.h>

#include "instep/hlo/kernel_view.h"
#include "instep/lower/view.h"

namespace instep::lower {

bool suits_cpu_kernel(const Values& operands) {
  return context().target().has_kernels && std::ranges::all_of(operands, [](Value x) {
           return !x || (is_float(x.dtype()) && x.count() > 0);
         });
}

bool suits_float32_kernel(const Values& operands) {
  return suits_cpu_kernel(operands) &&
         std::ranges::all_of(operands, [](Value x) { return !x || x.dtype() == DType::kF32; });
}

bool suits_tuned_kernel(const Values& operands) {
  return suits_cpu_kernel(operands) && std::ranges::all_of(operands, [](Value x) {
           return !x || has_tuned_kernels_for(scalar_type_of(x.dtype()));
         });
}

bool suits_widening_kernel(const Values& operands) {
  return suits_float32_kernel(operands) || suits_tuned_kernel(operands);
}

Values call_cpu_kernel(const std::string& name, const Values& operands, std::vector<Type> results,
                       KernelAttributes attributes, const Dims& order) {
  const auto is_ordered = [&](const Type& type) {
    return !order.empty() && type.rank() == std::ssize(order);
  };
  for (Type& type : results) {
    if (is_ordered(type)) type.shape = pick(type.shape, order);
  }
  CustomCall call{.target = "instep." + name,
                  .results = std::move(results),
                  .attributes = std::move(attributes)};
  Shape views;
  for (const Value x : operands) {
    if (!x) {
      KernelView::append(std::nullopt, views);
      continue;
    }
    const Context::Strided view = context().strided(x);
    call.operands.push_back(view.storage);
    KernelView::append(KernelView{view.offset, x.shape(), view.strides}, views);
  }
  call.attributes[std::string(KernelView::kAttribute)] = views;
  call.attributes["places"] = inverse(order);
  Values outputs = call.emit(context());
  for (Value& x : outputs) {
    if (is_ordered(x.type())) x = context().stored_in_order(transpose(x, inverse(order)), order);
  }
  return outputs;
}

void update_in_cpu_kernel(const std::string& name, const Values& written, const Values& read,
                          Value settings, KernelAttributes attributes) {
  const Shape shape = written[0].shape();
  const Dims order = memory_order(shape, context().strided(written[0]).strides);
  CustomCall call{.target = "instep." + name, .attributes = std::move(attributes)};
  for (const Values* tensors : {&written, &read}) {
    for (const Value x : *tensors) {
      require(x.shape() == shape, "the shapes differ");
      // In the storage's own shape, since XLA copies a reshaped array rather than overwrite it.
      const Value storage = context().strided(x).storage;
      call.operands.push_back(reshape(
          transpose(x, order), storage.count() == x.count() ? storage.shape() : Shape{x.count()}));
    }
  }
  call.operands.push_back(settings);
  for (int i = 0; i < std::ssize(written); ++i) {
    call.results.push_back(call.operands[i].type());
    call.in_place[i] = i;
  }
  const Values results = call.emit(context());
  for (size_t i = 0; i < written.size(); ++i) {
    context().update(written[i],
                     transpose(reshape(results[i], pick(shape, order)), inverse(order)));
  }
}

Dims format_of(const Values& tensors) {
  Dims order = dim_range(0, tensors[0].rank());
  const auto is_channels_last = [](Value x) {
    const Shape strides = context().strided(x).strides;
    return c10::is_channels_last_strides_2d(x.shape(), strides) ||
           c10::is_channels_last_strides_3d(x.shape(), strides);
  };
  if (std::ranges::any_of(tensors, is_channels_last)) {
    std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  }
  return order;
}

Value sum_over(Value x, const Dims& dims) {
  const Value plain = reduce_sum(widened(x), dims);
  const Dims kept = other_dims(x.rank(), dims);
  if (kept.empty() || !suits_widening_kernel({x})) return plain;
  // The kernel takes [outer, kept, inner], so the kept dimensions must lie together in memory.
  const Dims order = memory_order(x.shape(), context().strided(x).strides);
  const auto found = std::ranges::search(order, kept);
  if (found.empty()) return plain;
  const int64_t outer = element_count(pick(x.shape(), {order.begin(), found.begin()}));
  const int64_t inner = x.count() / outer / plain.count();
  // Its loops need a few vectors' worth of neighbours, and XLA fuses small sums for nothing.
  constexpr int64_t kShortestRun = 16;
  constexpr int64_t kFewestElements = 4096;
  if (outer == 1 || (inner > 1 ? inner : plain.count()) < kShortestRun ||
      x.count() < kFewestElements) {
    return plain;
  }
  const Value folded = reshape(transpose(x, order), {outer, plain.count(), inner});
  return call_cpu_kernel("sum_channels", {folded}, {plain.type()})[0];
}

Lowering prefer(Lowering special, Lowering general) {
  general.build = [first = std::move(special.build), second = general.build](Context& context) {
    const Values results = first(context);
    return results[0] ? results : second(context);
  };
  return general;
}

}  // namespace instep::lower
