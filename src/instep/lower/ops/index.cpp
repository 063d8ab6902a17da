#include <algorithm>

#include "instep/lower/kernel.h"

namespace instep::lower {
namespace {

Value as_indices(Value index) {
  require(index.dtype() == DType::kI64 || index.dtype() == DType::kI32, "indices of ",
          index.type());
  return convert(index, DType::kI64);
}

// Indices into a dimension of `size`, in [0, size). With `from_end`, negative ones count back.
Value checked(Value index, int64_t size, bool from_end = false) {
  index = as_indices(index);
  context().check_indices(index, (index >= (from_end ? -size : 0)) & (index < size),
                          text("is out of range for a dimension of size ", size, "."));
  return from_end ? select(index < 0, index + size, index) : index;
}

// Stacks coordinates along a new last dimension, as hlo::gather takes them.
Value coordinates(const Values& parts) {
  Shape shape;
  for (const Value part : parts) shape = broadcast_shapes(shape, part.shape());
  Values columns;
  for (const Value part : parts)
    columns.push_back(unsqueeze(broadcast_to(part, shape), std::ssize(shape)));
  return concatenate(columns, std::ssize(shape));
}

Value embedding(Value weight, Value index, int64_t /*padding*/, bool /*scale_by_frequency*/,
                bool sparse) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      !sparse, "The xla device has no sparse gradients. Build the embedding with sparse=False.");
  require(weight.rank() == 2, "the table must be a matrix");
  return gather(weight, coordinates({checked(index, weight.size(0))}));
}

Value embedding_backward(Value grad, Value index, int64_t rows, int64_t padding,
                         bool scale_by_frequency) {
  require(!scale_by_frequency, "scaling by frequency");
  const Type table{grad.dtype(), {rows, grad.size(-1)}};
  index = flatten(as_indices(index));
  grad = reshape(grad, {index.count(), grad.size(-1)});
  // Rows out of range are skipped, which is what the padding row needs.
  index = select(equal(index, padding), -1, index);
  if (suits_cpu_kernel({grad})) return call_cpu_kernel("sum_rows", {grad, index}, {table})[0];
  return scatter(broadcast_to(scalar_like(grad, 0), table.shape), coordinates({index}), grad,
                 [](Value a, Value b) { return a + b; });
}

Value index_select(Value x, int64_t dim, Value index) {
  require(x.rank() > 0 && index.rank() <= 1, "expected a vector of indices");
  dim = wrap_dim(dim, x.rank());
  const Value rows = coordinates({checked(flatten(index), x.size(dim))});
  return move_dim(gather(move_dim(x, dim, 0), rows), 0, dim);
}

Value gather_along(Value x, int64_t dim, Value index) {
  require(x.rank() > 0 && index.rank() == x.rank(), "the ranks differ");
  dim = wrap_dim(dim, x.rank());
  Values parts;
  for (int64_t each = 0; each < x.rank(); ++each) {
    require(each == dim || index.size(each) <= x.size(each), "the index is too large");
    parts.push_back(each == dim ? checked(index, x.size(dim))
                                : iota(context(), {DType::kI64, index.shape()}, each));
  }
  return gather(x, coordinates(parts));
}

// x[indices], where None stands for a whole dimension.
Value advanced_index(Value x, const Values& indices) {
  require(std::ssize(indices) <= x.rank(), "too many indices");
  Dims indexed;
  Values parts;
  for (int64_t dim = 0; dim < std::ssize(indices); ++dim) {
    if (!indices[dim]) continue;
    indexed.push_back(dim);
    parts.push_back(checked(indices[dim], x.size(dim), /*from_end=*/true));
  }
  require(!parts.empty(), "no index");
  Dims order = indexed;
  for (const int64_t dim : other_dims(x.rank(), indexed)) order.push_back(dim);
  const Value where = coordinates(parts);
  const Value picked = gather(transpose(x, order), where);
  // NumPy's rule: adjacent indices keep their place, and scattered ones come first.
  if (indexed.back() - indexed.front() + 1 != std::ssize(indexed)) return picked;
  const int64_t index_rank = where.rank() - 1;
  Dims back = dim_range(0, picked.rank());
  std::rotate(back.begin(), back.begin() + index_rank, back.begin() + index_rank + indexed.front());
  return transpose(picked, back);
}

INSTEP_LOWER("embedding", embedding);
INSTEP_LOWER("embedding_dense_backward", embedding_backward);
INSTEP_LOWER("index_select", index_select);
INSTEP_LOWER("gather", gather_along);
INSTEP_LOWER("index.Tensor", advanced_index);

}  // namespace
}  // namespace instep::lower
