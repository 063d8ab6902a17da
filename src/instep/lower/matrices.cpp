#include "instep/lower/matrices.h"

#include "instep/lower/arrays.h"

namespace instep::lower {
namespace {

Value line_at(Value x, int64_t dim, Value index) {
  Values corner(x.rank(), scalar_like(index, 0));
  corner[dim] = index;
  return dynamic_slice(x, corner, with_size(x.shape(), dim, 1));
}

}  // namespace

Value turned(Value x) { return move_dim(x, x.rank() - 1, x.rank() - 2); }
Value row_numbers(Value x) { return places({x.size(-2), 1}, 0); }
Value column_numbers(Value x) { return places({1, x.size(-1)}, 1); }
Value row_at(Value x, Value index) { return line_at(x, x.rank() - 2, index); }
Value column_at(Value x, Value index) { return line_at(x, x.rank() - 1, index); }
Value sum_of_rows(Value x) { return unsqueeze(reduce_sum(x, {x.rank() - 2}), x.rank() - 2); }

Shape batch_of(Value x) { return pick(x.shape(), dim_range(0, x.rank() - 2)); }

Shape with_sides(Shape batch, int64_t rows, int64_t columns) {
  batch.insert(batch.end(), {rows, columns});
  return batch;
}

Value diagonal_of(Value x) {
  const Value sums =
      reduce_sum(select(equal(row_numbers(x), column_numbers(x)), x, 0), {x.rank() - 2});
  return slice_dim(sums, x.rank() - 2, 0, std::min(x.size(-2), x.size(-1)));
}

Value identity(DType dtype, const Shape& shape) {
  const Value x = zeros(dtype, shape);
  return select(equal(row_numbers(x), column_numbers(x)), 1, x);
}

Value lower_triangle(Value x) { return select(row_numbers(x) >= column_numbers(x), x, 0); }
Value upper_triangle(Value x) { return select(row_numbers(x) <= column_numbers(x), x, 0); }

void broadcast_batches(Value& a, Value& b) {
  const Shape batch = broadcast_shapes(batch_of(a), batch_of(b));
  for (Value* x : {&a, &b}) *x = broadcast_to(*x, with_sides(batch, x->size(-2), x->size(-1)));
}

void require_matrices(const Values& all) {
  require_same_dtype(all);
  for (const Value x : all)
    require(x.rank() >= 2 && is_float(x.dtype()) && !is_half(x.dtype()), "expected matrices");
}

Value by_columns(Value x) {
  Dims order = dim_range(0, x.rank());
  std::swap(order[x.rank() - 2], order[x.rank() - 1]);
  return context().stored_in_order(x, order);
}

Value solve_triangular(Value a, Value b, bool is_upper, bool has_unit_diagonal) {
  require_matrices({a, b});
  require(a.size(-1) == a.size(-2) && a.size(-1) == b.size(-2), "the sizes differ");
  broadcast_batches(a, b);
  if (b.count() == 0) return b;
  return context().emit("stablehlo.triangular_solve", {a, b}, {b.type()},
                        verbatim(text(std::boolalpha, "left_side = true, lower = ", !is_upper,
                                      ", unit_diagonal = ", has_unit_diagonal,
                                      ", transpose_a = #stablehlo<transpose NO_TRANSPOSE>")))[0];
}

}  // namespace instep::lower
