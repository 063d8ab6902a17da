#include <ATen/core/Tensor.h>

#include "instep/lower/lowering.h"

namespace instep::lower {
namespace {

Value cat(Values parts, int64_t dim) {
  require(!parts.empty(), "nothing to concatenate");
  c10::ScalarType common = scalar_type_of(parts[0].dtype());
  for (const Value part : parts) common = c10::promoteTypes(common, scalar_type_of(part.dtype()));
  for (Value& part : parts) part = convert(part, dtype_of(common));
  // A tensor of shape [0] goes with any shape.
  const Value first = parts[0];
  std::erase_if(parts, [](Value part) { return part.shape() == Shape{0}; });
  if (parts.empty()) return first;

  const Value joined = concatenate(parts, wrap_dim(dim, parts[0].rank()));
  const auto is_channels_last = [](const at::Tensor* tensor) {
    return tensor->suggest_memory_format() != c10::MemoryFormat::Contiguous;
  };
  if (!std::ranges::all_of(context().arguments().tensors, is_channels_last)) return joined;
  Dims order = other_dims(joined.rank(), {1});
  order.push_back(1);
  return context().stored_in_order(joined, order);
}

// Column minus row, for each element of the last two dimensions.
Value diagonal_index(Value x) {
  const Type type{DType::kI64, {x.size(-2), x.size(-1)}};
  return iota(context(), type, 1) - iota(context(), type, 0);
}

Value constant_pad(Value x, const Shape& padding, const Number& value) {
  require(padding.size() % 2 == 0 && std::ssize(padding) <= 2 * x.rank(), "bad padding");
  Shape low(x.rank(), 0);
  Shape high(x.rank(), 0);
  for (int64_t i = 0; i < std::ssize(padding) / 2; ++i) {
    const int64_t dim = x.rank() - 1 - i;
    low[dim] = padding[2 * i];
    high[dim] = padding[2 * i + 1];
    require(x.size(dim) + std::min<int64_t>(low[dim], 0) + std::min<int64_t>(high[dim], 0) >= 0,
            "the padding removes too much");
  }
  return pad(x, value.to(x.dtype()), low, high);
}

INSTEP_LOWER("cat", cat);
INSTEP_LOWER("constant_pad_nd", constant_pad);
INSTEP_LOWER("tril", [](Value x, const Number& diagonal) {
  return select(diagonal_index(x) <= diagonal.to(DType::kI64), x, 0);
});
INSTEP_LOWER("triu", [](Value x, const Number& diagonal) {
  return select(diagonal_index(x) >= diagonal.to(DType::kI64), x, 0);
});

}  // namespace
}  // namespace instep::lower
