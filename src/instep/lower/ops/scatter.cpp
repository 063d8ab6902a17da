// Ops that write elements by index.

#include "instep/lower/arrays.h"

namespace instep::lower {
namespace {

// Combines updates into an array, at places that it knows.
using Writer = std::function<Value(Value array, Value updates, const Combine& combine)>;

Value floor_quotient(Value total, Value count) {
  if (is_float(total.dtype())) return total / count;
  return total / count - convert(total % count < 0, total.dtype());
}

// `how` is a reduction, or empty to overwrite.
Value write_into(Value x, Value updates, const Writer& write, const std::string& how,
                 bool include_self) {
  if (how.empty()) return write(x, updates, replace);
  const DType dtype = x.dtype();
  x = widened(x);
  updates = widened(updates);
  const auto combined = [&](Value identity, const Combine& combine) {
    if (!include_self) x = write(x, broadcast_to(identity, updates.shape()), replace);
    return write(x, updates, combine);
  };
  if (how == "prod") return convert(combined(scalar_like(x, 1), product_of), dtype);
  if (how == "amax") return convert(combined(lowest(context(), x.dtype()), maximum), dtype);
  if (how == "amin") return convert(combined(highest(context(), x.dtype()), minimum), dtype);
  const Value total = combined(scalar_like(x, 0), add);
  if (how == "sum") return convert(total, dtype);
  require(how == "mean", "an unknown reduction");
  const Value count = write(full_like(x, include_self ? 1 : 0), full_like(updates, 1), add);
  return convert(floor_quotient(total, maximum(count, 1)), dtype);
}

Value scatter_along(Value self, int64_t dim, Value index, Value source, const std::string& how,
                    bool include_self) {
  require_same_dtype({self, source});
  dim = wrap_dim(dim, self.rank());
  if (index.count() == 0) return self;
  const Value x = at_least_1d(self);
  const Value given = std::exchange(index, at_least_1d(checked(index, x.size(dim))));
  require(index.rank() == x.rank(), "the ranks differ");
  for (const int64_t other : other_dims(x.rank(), {dim})) {
    require(index.size(other) <= x.size(other), "the index is too large");
  }
  source = slice(at_least_1d(source), Shape(x.rank(), 0), index.shape());
  const Value vector = as_expanded_vector(given, x, dim);
  const Writer write = [&](Value array, Value updates, const Combine& combine) {
    return vector ? put(array, dim, vector, updates, combine)
                  : put_along(array, dim, index, updates, combine);
  };
  return reshape(write_into(x, source, write, how, include_self), self.shape());
}

Value scatter_with(Value x, int64_t dim, Value index, Value source, const std::string& how) {
  require(how == "add" || how == "multiply", "an unknown reduction");
  return scatter_along(x, dim, index, source, how == "add" ? "sum" : "prod", true);
}

Value for_each_index(const Number& value, Value x, Value index) {
  return broadcast_to(value.to(x.dtype()), index.shape());
}

Value write_slices(Value self, int64_t dim, Value index, Value source, const std::string& how,
                   bool include_self) {
  require_same_dtype({self, source});
  require(index.rank() <= 1 && source.rank() == self.rank(), "expected a vector of indices");
  dim = wrap_dim(dim, self.rank());
  const Value x = at_least_1d(self);
  index = flatten(checked(index, x.size(dim)));
  const Writer write = [&](Value array, Value updates, const Combine& combine) {
    return put(array, dim, index, updates, combine);
  };
  source = at_least_1d(source);
  return reshape(write_into(x, source, write, how, include_self), self.shape());
}

Value index_add(Value x, int64_t dim, Value index, Value source, const Number& alpha) {
  if (alpha.constant() != 1) source = source * alpha.to(source.dtype());
  return write_slices(x, dim, index, source, "sum", true);
}

Value index_copy(Value x, int64_t dim, Value index, Value source) {
  require(index.dtype() == DType::kI64, "expected int64");
  if (x.rank() + source.rank() == 1) source = reshape(source, Shape(x.rank(), 1));
  return write_slices(x, dim, index, source, "", true);
}

Value index_reduce(Value x, int64_t dim, Value index, Value source, const std::string& how,
                   bool include_self) {
  require(how != "sum" && !how.empty(), "an unknown reduction");
  return write_slices(x, dim, index, source, how, include_self);
}

Value index_fill(Value x, int64_t dim, Value index, Value value) {
  require(index.dtype() == DType::kI64 && index.rank() <= 1 && value.rank() == 0, "wrong ranks");
  dim = wrap_dim(dim, x.rank());
  const int64_t size = at_least_1d(x).size(dim);
  index = flatten(checked(index, size, /*from_end=*/true));
  const Value is_named =
      put(zeros(DType::kBool, {size}), 0, index, ~zeros(DType::kBool, index.shape()), replace);
  return select(x.rank() == 0 ? reshape(is_named, {}) : along_dim(is_named, dim, x.rank()),
                convert(value, x.dtype()), x);
}

Value put_flat(Value x, Value index, Value source, bool accumulate) {
  require(index.dtype() == DType::kI64, "expected int64");
  index = flatten(checked(index, x.count(), /*from_end=*/true));
  return reshape(put(flatten(x), 0, index, flatten(source), accumulate ? add : replace), x.shape());
}

// For each element, how many true ones come before it.
Value rank_among_true(Value mask) {
  require(mask.dtype() == DType::kBool, "expected a mask");
  return running_sum(convert(flatten(mask), DType::kI64), 0) - 1;
}

Value masked_scatter(Value x, Value mask, Value source) {
  require_same_dtype({x, source});
  mask = broadcast_to(mask, x.shape());
  const Value ranks = rank_among_true(mask);
  context().check_values(ranks < source.count(), "the source has fewer elements than the mask.");
  if (source.count() == 0) return x;
  return select(mask, reshape(take(flatten(source), 0, ranks), x.shape()), x);
}

Value masked_scatter_backward(Value grad, Value mask, const Shape& sizes) {
  const Shape shape = broadcast_shapes(grad.shape(), mask.shape());
  mask = broadcast_to(mask, shape);
  const Value where = select(flatten(mask), rank_among_true(mask), -1);
  return reshape(put(zeros(grad.dtype(), {element_count(sizes)}), 0, where,
                     flatten(broadcast_to(grad, shape)), replace),
                 sizes);
}

Value unfold_backward(Value grad, const Shape& sizes, int64_t dim, int64_t size, int64_t step) {
  if (sizes.empty()) return reduce_sum(grad, dim_range(0, grad.rank()));
  dim = wrap_dim(dim, std::ssize(sizes));
  const Shape windows{grad.size(dim), size};
  const Value where = places(windows, 0) * step + places(windows, 1);
  const Value slices = widened(move_dim(grad, grad.rank() - 1, dim + 1));
  return convert(put(zeros(slices.dtype(), sizes), dim, where, slices, add), grad.dtype());
}

INSTEP_LOWER("scatter.src", [](Value x, int64_t dim, Value index, Value source) {
  return scatter_along(x, dim, index, source, "", true);
});
INSTEP_LOWER("scatter.value", [](Value x, int64_t dim, Value index, const Number& value) {
  return scatter_along(x, dim, index, for_each_index(value, x, index), "", true);
});
INSTEP_LOWER("scatter.reduce", scatter_with);
INSTEP_LOWER("scatter.value_reduce",
             [](Value x, int64_t dim, Value index, const Number& value, const std::string& how) {
               return scatter_with(x, dim, index, for_each_index(value, x, index), how);
             });
INSTEP_LOWER("scatter_add", [](Value x, int64_t dim, Value index, Value source) {
  return scatter_along(x, dim, index, source, "sum", true);
});
INSTEP_LOWER("scatter_reduce.two", [](Value x, int64_t dim, Value index, Value source,
                                      const std::string& how, bool include_self) {
  require(!how.empty(), "an unknown reduction");
  return scatter_along(x, dim, index, source, how, include_self);
});
INSTEP_LOWER("index_add", index_add);
INSTEP_LOWER("index_copy", index_copy);
INSTEP_LOWER("index_reduce", index_reduce);
INSTEP_LOWER("index_fill_.int_Tensor", index_fill);
INSTEP_LOWER("index_fill_.int_Scalar", [](Value x, int64_t dim, Value index, const Number& value) {
  return index_fill(x, dim, index, value.to(x.dtype()));
});
INSTEP_LOWER("put_", put_flat);
INSTEP_LOWER("masked_scatter_", masked_scatter);
INSTEP_LOWER("masked_scatter_backward", masked_scatter_backward);
INSTEP_LOWER("unfold_backward", unfold_backward);

}  // namespace
}  // namespace instep::lower
