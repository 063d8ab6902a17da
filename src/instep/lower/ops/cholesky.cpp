// Cholesky's factorization, and triangular systems.

#include <torch/version.h>

#include "instep/hlo/loop.h"
#include "instep/lower/arrays.h"
#include "instep/lower/matrices.h"
#include "instep/lower/ops/library.h"

namespace instep::lower {
namespace {

// The order of the first leading minor that is not positive definite, or 0. XLA gives only NaNs, so
// this eliminates again, if there are any.
Value first_bad_minor(Value a, Value factor) {
  const Value has_failed = reduce_max(~(diagonal_of(factor) > 0), dim_range(0, a.rank() - 1));
  const Value found = for_loop(convert(has_failed, DType::kI64) * a.size(-1),
                               {a, zeros(DType::kI64, with_sides(batch_of(a), 1, 1))},
                               [](Value j, const Values& now) -> Values {
                                 const Value column = column_at(now[0], j);
                                 const Value pivot = row_at(column, j);
                                 return {now[0] - column * turned(column) / pivot,
                                         select(equal(now[1], 0) & ~(pivot > 0), j + 1, now[1])};
                               })[1];
  return convert(reshape(found, batch_of(a)), DType::kI32);
}

Values cholesky_with_info(Value a, bool is_upper, bool checks) {
  require_matrices({a});
  require(a.size(-1) == a.size(-2) && !checks, "unsuitable operands");
  if (a.count() == 0) return {a, zeros(DType::kI32, batch_of(a))};
  if (is_upper) a = turned(a);
  const Value factor = lower_triangle(
      context().emit("stablehlo.cholesky", {a}, {a.type()}, verbatim("lower = true"))[0]);
  return {by_columns(is_upper ? turned(factor) : factor), first_bad_minor(a, factor)};
}

Value solve_by_cholesky(Value b, Value factor, bool is_upper) {
  const Value lower = is_upper ? turned(factor) : factor;
  return by_columns(solve_triangular(turned(lower), solve_triangular(lower, b, false), true));
}

INSTEP_LOWER_OFF_CPU("linalg_cholesky_ex", cholesky_with_info);
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 14
INSTEP_LOWER_OFF_CPU("cholesky", [](Value a, bool is_upper) {
  const Values results = cholesky_with_info(a, is_upper, false);
  context().check_values(equal(results[1], 0), "the matrix is not positive definite.");
  return results[0];
});
#endif
INSTEP_LOWER_OFF_CPU("_cholesky_solve_helper", solve_by_cholesky);
INSTEP_LOWER_OFF_CPU("cholesky_inverse", [](Value factor, bool is_upper) {
  require_matrices({factor});
  context().check_values(not_equal(diagonal_of(factor), 0), "the factor's diagonal holds a zero.");
  return solve_by_cholesky(identity(factor.dtype(), factor.shape()), factor, is_upper);
});
INSTEP_LOWER_OFF_CPU("linalg_solve_triangular", [](Value a, Value b, bool is_upper, bool is_left,
                                                   bool is_unit) {
  require_matrices({a, b});
  return is_left ? solve_triangular(a, b, is_upper, is_unit)
                 : turned(solve_triangular(turned(a), turned(b), !is_upper, is_unit));
});
INSTEP_LOWER_OFF_CPU("triangular_solve",
                     [](Value b, Value a, bool is_upper, bool is_turned, bool is_unit) -> Values {
                       require_matrices({a, b});
                       broadcast_batches(a, b);
                       return {by_columns(solve_triangular(is_turned ? turned(a) : a, b,
                                                           is_upper != is_turned, is_unit)),
                               by_columns(a)};
                     });

}  // namespace
}  // namespace instep::lower
