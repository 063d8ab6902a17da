#include "instep/lower/arrays.h"

#include <algorithm>
#include <bit>

#include "instep/hlo/loop.h"
#include "instep/hlo/window.h"

namespace instep::lower {
namespace {

// Moves the `count` dimensions that start at `from` to the front.
Dims to_front(int64_t rank, int64_t from, int64_t count) {
  Dims order = dim_range(0, rank);
  std::rotate(order.begin(), order.begin() + from, order.begin() + from + count);
  return order;
}

}  // namespace

Value zeros(DType dtype, const Shape& shape) {
  return broadcast_to(integer_constant(context(), dtype, 0), shape);
}

Value places(const Shape& shape, int64_t dim) { return iota(context(), {DType::kI64, shape}, dim); }

Value at_least_1d(Value x) { return x.rank() == 0 ? flatten(x) : x; }

Value along_dim(Value vector, int64_t dim, int64_t rank) {
  return reshape(vector, with_size(Shape(rank, 1), dim, vector.count()));
}

Shape with_size(Shape shape, int64_t dim, int64_t size) {
  require(dim >= 0 && dim < std::ssize(shape), "no dimension ", dim);
  shape[dim] = size;
  return shape;
}

Value as_indices(Value index) {
  require(index.dtype() == DType::kI64 || index.dtype() == DType::kI32, "indices of ",
          index.type());
  return convert(index, DType::kI64);
}

Value checked(Value index, int64_t size, bool from_end) {
  const Value given = std::exchange(index, as_indices(index));
  context().check_indices(
      given, {.low = from_end ? -size : 0,
              .end = size,
              .complaint = text("is out of range for a dimension of size ", size, ".")});
  return from_end ? select(index < 0, index + size, index) : index;
}

Value as_expanded_vector(Value index, Value x, int64_t dim) {
  if (x.rank() < 2 || index.shape() != with_size(x.shape(), dim, index.size(dim))) return {};
  const Shape strides = context().strided(index).strides;
  for (const int64_t other : other_dims(x.rank(), {dim})) {
    if (strides[other] != 0 && index.size(other) > 1) return {};
  }
  const Shape vector = with_size(Shape(x.rank(), 1), dim, index.size(dim));
  return as_indices(flatten(slice(index, Shape(x.rank(), 0), vector)));
}

void check_labels(Value target, int64_t classes, int64_t ignored) {
  context().check_indices(target,
                          {.low = 0,
                           .end = classes,
                           .ignored = ignored,
                           .complaint = text("is not a label among ", classes, " classes.")});
}

Value coordinates(const Values& parts) {
  Shape shape;
  for (const Value part : parts) shape = broadcast_shapes(shape, part.shape());
  Values columns;
  for (const Value part : parts) {
    columns.push_back(unsqueeze(broadcast_to(part, shape), std::ssize(shape)));
  }
  return concatenate(columns, std::ssize(shape));
}

namespace {

Value coordinates_along(Value index, int64_t dim) {
  Values parts;
  for (int64_t each = 0; each < index.rank(); ++each) {
    parts.push_back(each == dim ? index : places(index.shape(), each));
  }
  return coordinates(parts);
}

}  // namespace

Value take_along(Value x, int64_t dim, Value index) {
  if (suits_batches(x, dim, index)) return gather_in_batches(x, dim, index);
  return gather(x, coordinates_along(index, dim));
}

Value put_along(Value x, int64_t dim, Value index, Value updates, const Combine& combine) {
  if (suits_batches(x, dim, index)) return scatter_in_batches(x, dim, index, updates, combine);
  return scatter(x, coordinates_along(index, dim), updates, combine);
}

Value take(Value x, int64_t dim, Value index) {
  const Value picked = gather(move_dim(x, dim, 0), coordinates({index}));
  return transpose(picked, inverse(to_front(picked.rank(), dim, index.rank())));
}

Value put(Value x, int64_t dim, Value index, Value slices, const Combine& combine) {
  require(slices.rank() == x.rank() - 1 + index.rank(), "the ranks differ");
  slices = transpose(slices, to_front(slices.rank(), dim, index.rank()));
  return move_dim(scatter(move_dim(x, dim, 0), coordinates({index}), slices, combine), 0, dim);
}

Value running_sum(Value x, int64_t dim) { return scan(x, scalar_like(x, 0), dim, add); }

Value search_sorted(Value sequence, Value x, bool right) {
  const Value start = zeros(DType::kI64, x.shape());
  const int64_t size = sequence.size(-1);
  if (size == 0) return start;
  const int64_t rounds = std::bit_width(static_cast<uint64_t>(size));
  return for_loop(rounds, {start, start + size, sequence, x},
                  [right](Value /*round*/, const Values& now) -> Values {
                    const Value middle = (now[0] + now[1]) / 2;
                    const Value found = take_along(now[2], now[2].rank() - 1, middle);
                    const Value is_after =
                        (now[0] < now[1]) & ~(right ? found > now[3] : found >= now[3]);
                    return {select(is_after, middle + 1, now[0]), select(is_after, now[1], middle),
                            now[2], now[3]};
                  })[0];
}

Values only_wanted(Values grads, const std::vector<bool>& wanted) {
  for (size_t i = 0; i < grads.size(); ++i) {
    if (!wanted[i]) grads[i] = {};
  }
  return grads;
}

Value in_format_of_inputs(Value result, size_t count) {
  const auto& tensors = context().arguments().tensors;
  const auto is_channels_last = [](const at::Tensor* tensor) {
    return tensor->suggest_memory_format() != c10::MemoryFormat::Contiguous;
  };
  const std::span first(tensors.data(), std::min(count, tensors.size()));
  if (result.rank() < 4 || !std::ranges::all_of(first, is_channels_last)) return result;
  Dims order = other_dims(result.rank(), {1});
  order.push_back(1);
  return context().stored_in_order(result, order);
}

}  // namespace instep::lower
