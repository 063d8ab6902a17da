#include "instep/lower/kernel.h"

#include <algorithm>

#include <c10/core/MemoryFormat.h>

#include "instep/hlo/kernel_view.h"
#include "instep/lower/view.h"

namespace instep::lower {
namespace {

// Turns a kernel's rule into one for the buffers that it gets.
class RuleWriter {
 public:
  explicit RuleWriter(std::string_view rule) : rest_(rule) {}

  void skip() { next_word(); }

  // For the next operand or result, whose dimensions lie in that order.
  std::string take(const Dims& order) {
    std::string word = next_word();
    const std::string sign = word.starts_with('+') ? "+" : "";
    word.erase(0, sign.size());
    const std::string undivided(order.size(), '.');
    word = word.ends_with('*') ? word.substr(0, word.size() - 1) + undivided
                               : (undivided + word).substr(word.size());
    return sign + join(order, "", [&](int64_t dim) { return word[dim]; });
  }

 private:
  std::string next_word() {
    const std::string_view word = rest_.substr(0, rest_.find_first_of(",-"));
    rest_.remove_prefix(word.size());
    rest_.remove_prefix(rest_.starts_with("->") ? 2 : std::min<size_t>(1, rest_.size()));
    return std::string(word);
  }

  std::string_view rest_;
};

}  // namespace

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

Values call_cpu_kernel(const std::string& name, std::string_view rule, const Values& operands,
                       const std::vector<Type>& results, KernelAttributes attributes,
                       const Dims& order) {
  const bool is_divided = context().target().is_partitioned() && !rule.empty();
  const auto is_ordered = [&](const Type& type) {
    return !order.empty() && type.rank() == std::ssize(order);
  };
  CustomCall call{.target = "instep." + name, .attributes = std::move(attributes)};
  Shape views;
  RuleWriter writer(rule);
  std::vector<std::string> of_operands;
  for (const Value x : operands) {
    if (!x) {
      KernelView::append(std::nullopt, views);
      writer.skip();
      continue;
    }
    const Context::Strided view = context().strided(x);
    if (is_divided) {
      const Dims own = memory_order(x.shape(), view.strides);
      call.operands.push_back(transpose(x, own));
      KernelView::append(KernelView{KernelView::kPermutedBuffer, x.shape(), inverse(own)}, views);
      of_operands.push_back(writer.take(own));
    } else {
      call.operands.push_back(view.storage);
      KernelView::append(KernelView{view.offset, x.shape(), view.strides}, views);
    }
  }
  std::vector<std::string> of_results;
  for (const Type& type : results) {
    const Dims own = is_ordered(type) ? order : dim_range(0, type.rank());
    call.results.push_back({type.dtype, pick(type.shape, own)});
    if (is_divided) of_results.push_back(writer.take(own));
  }
  call.attributes[std::string(KernelView::kAttribute)] = views;
  call.attributes["places"] = inverse(order);
  Values outputs = call.emit(context());
  if (is_divided) context().divide_by(join(of_operands, ",") + "->" + join(of_results, ","));
  for (Value& x : outputs) {
    if (is_ordered(x.type())) x = context().stored_in_order(transpose(x, inverse(order)), order);
  }
  return outputs;
}

std::string rule_for_rows(Value x, size_t operands, size_t results) {
  // A vector that has no rows takes the last letter, which is undivided.
  const std::string word = letters_for(x.rank(), x.rank() - 1);
  return join(std::vector(operands, word), ",") + "->" + join(std::vector(results, word), ",");
}

void update_in_cpu_kernel(const std::string& name, const Values& written, const Values& read,
                          Value settings, KernelAttributes attributes) {
  const bool is_divided = context().target().is_partitioned();
  const Shape shape = written[0].shape();
  const Dims order = memory_order(shape, context().strided(written[0]).strides);
  CustomCall call{.target = "instep." + name, .attributes = std::move(attributes)};
  for (const Values* tensors : {&written, &read}) {
    for (const Value x : *tensors) {
      require(x.shape() == shape, "the shapes differ");
      Value& operand = call.operands.emplace_back(transpose(x, order));
      if (is_divided) continue;
      // In the storage's own shape, since XLA copies a reshaped array rather than overwrite it.
      const Value storage = context().strided(x).storage;
      operand = reshape(operand, storage.count() == x.count() ? storage.shape() : Shape{x.count()});
    }
  }
  call.operands.push_back(settings);
  for (int i = 0; i < std::ssize(written); ++i) {
    call.results.push_back(call.operands[i].type());
    call.in_place[i] = i;
  }
  const Values results = call.emit(context());
  if (is_divided) {
    const std::string word = letters_for(std::ssize(shape));
    const auto words = [&](size_t count) { return join(std::vector(count, word), ","); };
    context().divide_by(words(written.size() + read.size()) + ",.->" + words(written.size()));
  }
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
  return reshape(
      call_cpu_kernel("sum_channels", "ocp->c", {folded}, {{plain.dtype(), {plain.count()}}})[0],
      plain.shape());
}

Lowering prefer(Lowering special, Lowering general) {
  general.build = [first = std::move(special.build), second = general.build](Context& context) {
    const Values results = first(context);
    return results[0] ? results : second(context);
  };
  return general;
}

}  // namespace instep::lower
