// The QR factorization, as a product of reflections that are stored as LAPACK's geqrf does.

#include "instep/hlo/loop.h"
#include "instep/lower/arrays.h"
#include "instep/lower/matrices.h"
#include "instep/lower/ops/library.h"

namespace instep::lower {
namespace {

// By I - tau v v^T, where v is 1 in row `j`, and `column` below that.
Value reflected(Value x, Value column, Value j, Value tau) {
  const Value row = row_numbers(x);
  const Value v = select(row > j, column, convert(equal(row, j), x.dtype()));
  return x - tau * v * sum_of_rows(v * x);
}

// The state is the matrix and a column of the factors tau.
Values reflect_column(Value j, const Values& now) {
  const Value a = now[0];
  const Value row = row_numbers(a);
  const Value column = select(row >= j, column_at(a, j), 0);
  const Value top = row_at(column, j);
  const Dims down{a.rank() - 2};
  // So that the squares neither overflow nor vanish.
  const Value unit = keep_dims(reduce_max(abs(column), down), down);
  const Value length = unit * sqrt(sum_of_rows((column / unit) * (column / unit)));
  const Value is_done = ~keep_dims(reduce_max((row > j) & not_equal(column, 0), down), down);
  const Value diagonal = select(is_done, top, select(top < 0, length, -length));
  const Value tau = select(is_done, 0, (diagonal - top) / diagonal);
  const Value stored = select(row > j, select(is_done, 0, column / (top - diagonal)), diagonal);
  const Value place = column_numbers(a);
  return {select(place > j, reflected(a, stored, j, tau),
                 select(equal(place, j) & (row >= j), stored, a)),
          select(equal(row_numbers(now[1]), j), tau, now[1])};
}

Values reflections_of(Value a) {
  require_matrices({a});
  const int64_t steps = std::min(a.size(-2), a.size(-1));
  Values state{a, zeros(a.dtype(), with_sides(batch_of(a), steps, 1))};
  if (a.count() > 0) state = for_loop(steps, state, reflect_column);
  return {by_columns(state[0]), reduce_sum(state[1], {a.rank() - 1})};
}

// Q @ x, or Q^T @ x.
Value times_reflections(Value stored, Value taus, Value x, bool is_turned) {
  require_matrices({stored, x, unsqueeze(taus, taus.rank())});
  const int64_t count = taus.size(-1);
  taus = unsqueeze(taus, taus.rank());
  require(batch_of(stored) == batch_of(x) && batch_of(taus) == batch_of(x) &&
              stored.size(-2) == x.size(-2) && count <= std::min(stored.size(-2), stored.size(-1)),
          "the sizes differ");
  if (x.count() == 0 || count == 0) return x;
  return for_loop(count, {x, stored, taus}, [=](Value turn, const Values& now) -> Values {
    const Value j = is_turned ? turn : (count - 1) - turn;
    return {reflected(now[0], column_at(now[1], j), j, row_at(now[2], j)), now[1], now[2]};
  })[0];
}

Value first_columns(Value stored, Value taus, int64_t count) {
  const Value start =
      identity(stored.dtype(), with_sides(batch_of(stored), stored.size(-2), count));
  return by_columns(times_reflections(stored, taus, start, false));
}

Values orthogonal_and_triangle(Value a, const std::string& mode) {
  require(mode == "reduced" || mode == "complete" || mode == "r", "an unknown mode");
  const Values found = reflections_of(a);
  const int64_t count = mode == "complete" ? a.size(-2) : found[1].size(-1);
  return {mode == "r" ? zeros(a.dtype(), {0}) : first_columns(found[0], found[1], count),
          by_columns(slice_dim(upper_triangle(found[0]), a.rank() - 2, 0, count))};
}

INSTEP_LOWER_OFF_CPU("geqrf", reflections_of);
INSTEP_LOWER_OFF_CPU("linalg_qr", orthogonal_and_triangle);
INSTEP_LOWER_OFF_CPU("linalg_householder_product", [](Value stored, Value taus) {
  require(stored.rank() >= 2 && stored.size(-2) >= stored.size(-1), "expected tall matrices");
  return first_columns(stored, taus, stored.size(-1));
});
INSTEP_LOWER_OFF_CPU("ormqr", [](Value stored, Value taus, Value x, bool is_left, bool is_turned) {
  require_matrices({x});
  return by_columns(is_left ? times_reflections(stored, taus, x, is_turned)
                            : turned(times_reflections(stored, taus, turned(x), !is_turned)));
});

}  // namespace
}  // namespace instep::lower
