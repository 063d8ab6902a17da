// Gaussian elimination with partial pivoting, and the solvers, inverses and determinants made of
// it.

#include "instep/hlo/loop.h"
#include "instep/lower/arrays.h"
#include "instep/lower/matrices.h"
#include "instep/lower/ops/library.h"

namespace instep::lower {
namespace {

Value swap_rows(Value x, Value first, Value second) {
  const Value row = row_numbers(x);
  const Value other = sum_of_rows(select(equal(row, second), x, 0));
  return select(equal(row, first), other, select(equal(row, second), row_at(x, first), x));
}

// The state is the matrix and a column of pivots.
Values eliminate_column(Value j, const Values& now) {
  const Value row = row_numbers(now[0]);
  const Value column = column_numbers(now[0]);
  const Dims down{now[0].rank() - 2};
  const Value sizes = select(row >= j, abs(column_at(now[0], j)), -1);
  const Value is_best = (row >= j) & ~(sizes < keep_dims(reduce_max(sizes, down), down));
  const Value best = keep_dims(reduce_min(select(is_best, row, now[0].size(-2)), down), down);
  const Value a = swap_rows(now[0], j, best);
  const Value below = column_at(a, j);
  const Value pivot = row_at(below, j);
  const Value factors = select(equal(pivot, 0), below, below / pivot);
  return {
      select((row > j) & (column >= j), select(column > j, a - factors * row_at(a, j), factors), a),
      select(equal(row_numbers(now[1]), j), best, now[1])};
}

// As LAPACK's getrf leaves it: both triangles in one matrix, and pivots that count from 1.
struct Elimination {
  static Elimination of(Value a) {
    require_matrices({a});
    const int64_t steps = std::min(a.size(-2), a.size(-1));
    Values state{a, zeros(DType::kI64, with_sides(batch_of(a), steps, 1))};
    if (a.count() > 0) state = for_loop(steps, state, eliminate_column);
    return {by_columns(state[0]), convert(reduce_sum(state[1] + 1, {a.rank() - 1}), DType::kI32)};
  }

  static Elimination of_square(Value a) {
    require(a.rank() >= 2 && a.size(-1) == a.size(-2), "expected square matrices");
    return of(a);
  }

  Dims last() const { return {pivots.rank() - 1}; }
  Value steps() const { return places({pivots.size(-1)}, 0) + 1; }

  // The place of the first zero on the diagonal, or 0.
  Value info() const {
    const int64_t none = pivots.size(-1) + 1;
    return convert(
        minimum(reduce_min(select(equal(diagonal_of(triangles), 0), steps(), none), last()), none) %
            none,
        DType::kI32);
  }

  // The signs of the swaps.
  Value signs() const {
    return convert(equal(convert(pivots, DType::kI64), steps()), triangles.dtype()) * 2 - 1;
  }

  // A column that says which row of the matrix each row of the triangles' product is.
  Value order() const {
    const Value column = unsqueeze(convert(pivots, DType::kI64) - 1, pivots.rank());
    const Value start =
        broadcast_to(row_numbers(triangles), with_sides(batch_of(column), triangles.size(-2), 1));
    if (pivots.count() == 0) return start;
    return for_loop(pivots.size(-1), {start, column}, [](Value j, const Values& now) -> Values {
      return {swap_rows(now[0], j, row_at(now[1], j)), now[1]};
    })[0];
  }

  // The permutation P of A = PLU.
  Value is_moved() const { return equal(turned(order()), row_numbers(triangles)); }

  Values unpacked() const {
    const int64_t rank = triangles.rank();
    const int64_t count = std::min(triangles.size(-2), triangles.size(-1));
    const Value lower = slice_dim(lower_triangle(triangles), rank - 1, 0, count);
    return {convert(is_moved(), triangles.dtype()),
            select(equal(row_numbers(lower), column_numbers(lower)), 1, lower),
            slice_dim(upper_triangle(triangles), rank - 2, 0, count)};
  }

  Value solve(Value b, bool is_left, bool is_turned) const {
    require_matrices({triangles, b});
    if (!is_left) return turned(solve(turned(b), true, !is_turned));
    const auto in_order = [](Value x, Value rows) {
      broadcast_batches(x, rows);
      return x.count() == 0 ? x : take_along(x, x.rank() - 2, broadcast_to(rows, x.shape()));
    };
    require(b.size(-2) == triangles.size(-2), "the sizes differ");
    if (!is_turned) {
      return solve_triangular(triangles,
                              solve_triangular(triangles, in_order(b, order()), false, true), true);
    }
    const Value both = turned(triangles);
    const Value places_of_rows =
        turned(sum_of_rows(select(turned(is_moved()), row_numbers(triangles), 0)));
    return in_order(solve_triangular(both, solve_triangular(both, b, false), true, true),
                    places_of_rows);
  }

  Value triangles;
  Value pivots;
};

Elimination given_elimination(Value triangles, Value pivots) {
  require_matrices({triangles});
  Shape shape = batch_of(triangles);
  shape.push_back(std::min(triangles.size(-2), triangles.size(-1)));
  require(pivots.type() == Type{DType::kI32, shape}, "unsuitable pivots");
  context().check_values((pivots >= 1) & (pivots <= triangles.size(-2)),
                         "pivots must be from 1 to the number of rows.");
  return {triangles, pivots};
}

Values solve_with_info(Value a, Value b, bool is_left, bool checks) {
  const Elimination lu = Elimination::of_square(a);
  const bool is_vector = b.rank() == 1 || b.shape() == pick(a.shape(), dim_range(0, a.rank() - 1));
  require(!checks && (is_left || !is_vector), "unsuitable operands");
  const Value x = lu.solve(is_vector ? unsqueeze(b, b.rank()) : b, is_left, false);
  return {is_vector ? reduce_sum(x, {x.rank() - 1}) : by_columns(x), lu.triangles, lu.pivots,
          lu.info()};
}

// PyTorch's derivatives take a contiguous matrix to have been factored as its transpose.
Elimination for_determinant(Value a) {
  require_matrices({a});
  return Elimination::of_square(context().arguments().tensors[0]->is_contiguous() ? turned(a) : a);
}

Values determinant(Value a) {
  const Elimination lu = for_determinant(a);
  return {reduce_product(diagonal_of(lu.triangles) * lu.signs(), lu.last()), lu.triangles,
          lu.pivots};
}

Values log_determinant(Value a) {
  const Elimination lu = for_determinant(a);
  const Value diagonal = diagonal_of(lu.triangles);
  return {reduce_product(sign(diagonal) * lu.signs(), lu.last()),
          reduce_sum(log(abs(diagonal)), lu.last()), lu.triangles, lu.pivots};
}

INSTEP_LOWER_OFF_CPU("linalg_lu_factor_ex", [](Value a, bool pivots, bool checks) -> Values {
  require(pivots && !checks, "unsuitable options");
  const Elimination lu = Elimination::of(a);
  return {lu.triangles, lu.pivots, lu.info()};
});
INSTEP_LOWER_OFF_CPU("linalg_lu", [](Value a, bool pivots) {
  require(pivots, "unsuitable options");
  return Elimination::of(a).unpacked();
});
INSTEP_LOWER_OFF_CPU("lu_unpack", [](Value triangles, Value pivots, bool wants_triangles,
                                     bool wants_order) {
  const Values all = given_elimination(triangles, pivots).unpacked();
  const auto unless = [](bool is_wanted, Value x) { return is_wanted ? x : zeros(x.dtype(), {0}); };
  return Values{unless(wants_order, all[0]), unless(wants_triangles, all[1]),
                unless(wants_triangles, all[2])};
});
INSTEP_LOWER_OFF_CPU("linalg_lu_solve", [](Value triangles, Value pivots, Value b, bool is_left,
                                           bool is_turned) {
  return by_columns(given_elimination(triangles, pivots).solve(b, is_left, is_turned));
});
INSTEP_LOWER_OFF_CPU("linalg_inv_ex", [](Value a, bool checks) -> Values {
  require(!checks, "unsuitable options");
  const Elimination lu = Elimination::of_square(a);
  return {by_columns(lu.solve(identity(a.dtype(), a.shape()), true, false)), lu.info()};
});
INSTEP_LOWER_OFF_CPU("_linalg_solve_ex", solve_with_info);
INSTEP_LOWER_OFF_CPU("_linalg_det", determinant);
INSTEP_LOWER_OFF_CPU("_linalg_slogdet", log_determinant);

}  // namespace
}  // namespace instep::lower
