#include "instep/lower/lowering.h"

namespace instep::lower {
namespace {

Value is_finite(Value x) { return abs(x) < highest(context(), x.dtype()); }

// The device calls it once for each gradient.
Values unscale(const Values& grads, Value found_inf, Value inverse_scale) {
  const Value grad = widened(grads.at(0));
  require_float(grad);
  const Value is_sound = reduce_min(is_finite(grad), dim_range(0, grad.rank()));
  context().update(found_inf, select(is_sound, found_inf, 1));
  context().update(grads.at(0), grad * convert(reshape(inverse_scale, {}), grad.dtype()));
  return {};
}

Value update_scale(Value scale, Value streak, Value found_inf, const Number& growth,
                   const Number& backoff, int64_t interval) {
  const Value overflowed = not_equal(reshape(found_inf, {}), 0);
  const Value is_due = equal(streak + 1, interval);
  context().update(streak, select(overflowed | is_due, 0, streak + 1));
  const Value grown = scale * growth.to(scale.dtype());
  return select(overflowed, scale * backoff.to(scale.dtype()),
                select(reshape(is_due, {}) & is_finite(grown), grown, scale));
}

INSTEP_LOWER("_amp_foreach_non_finite_check_and_unscale_", unscale);
INSTEP_LOWER("_amp_update_scale_", update_scale);

}  // namespace
}  // namespace instep::lower
