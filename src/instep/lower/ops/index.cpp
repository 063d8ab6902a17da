// Ops that pick elements by index.

#include "instep/lower/arrays.h"

namespace instep::lower {
namespace {

Value index_select(Value x, int64_t dim, Value index) {
  require(index.rank() <= 1 && (x.rank() > 0 || index.count() == 1), "expected a vector");
  dim = wrap_dim(dim, x.rank());
  const Value picked = take(at_least_1d(x), dim, flatten(checked(index, at_least_1d(x).size(dim))));
  return x.rank() == 0 ? reshape(picked, {}) : picked;
}

Value gather_along(Value x, int64_t dim, Value index) {
  dim = wrap_dim(dim, x.rank());
  if (index.count() == 0) return zeros(x.dtype(), index.shape());
  x = at_least_1d(x);
  const Value where = at_least_1d(checked(index, x.size(dim)));
  require(where.rank() == x.rank(), "the ranks differ");
  for (const int64_t other : other_dims(x.rank(), {dim})) {
    require(where.size(other) <= x.size(other), "the index is too large");
  }
  if (const Value vector = as_expanded_vector(index, x, dim)) return take(x, dim, vector);
  return reshape(take_along(x, dim, where), index.shape());
}

Value take_flat(Value x, Value index) {
  require(index.dtype() == DType::kI64, "expected int64");
  return take(flatten(x), 0, checked(index, x.count(), /*from_end=*/true));
}

// Which element each of the `total` places of the result repeats.
Value repeat_interleave(Value repeats, std::optional<int64_t> output_size) {
  const int64_t total = output_size.value_or(-1);
  require(repeats.rank() == 1 && total >= 0, "the result's size depends on the data");
  const Value counts = as_indices(repeats);
  context().check_values(reduce_min(counts >= 0, {0}) & equal(reduce_sum(counts, {0}), total),
                         "the repeats must not be negative, and must add up to output_size.");
  const Value ends =
      put(zeros(DType::kI64, {total}), 0, running_sum(counts, 0), full_like(counts, 1), add);
  return convert(running_sum(ends, 0), repeats.dtype());
}

Value nonzero_static(Value x, int64_t size, int64_t fill) {
  if (x.rank() == 0) return zeros(DType::kI64, {size, 0});
  const Value is_set = flatten(convert(x, DType::kBool));
  const Value row = select(is_set, running_sum(convert(is_set, DType::kI64), 0) - 1, -1);
  Values parts;
  for (int64_t dim = 0; dim < x.rank(); ++dim) parts.push_back(flatten(places(x.shape(), dim)));
  const Value unused =
      broadcast_to(integer_constant(context(), DType::kI64, fill), {size, x.rank()});
  return size == 0 ? unused : put(unused, 0, row, coordinates(parts), replace);
}

INSTEP_LOWER("index_select", index_select);
INSTEP_LOWER("gather", gather_along);
INSTEP_LOWER("take", take_flat);
INSTEP_LOWER("repeat_interleave.Tensor", repeat_interleave);
INSTEP_LOWER("nonzero_static", nonzero_static);

}  // namespace
}  // namespace instep::lower
