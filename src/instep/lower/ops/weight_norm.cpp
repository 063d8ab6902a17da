// A weight as a direction, and a length for each slice along one dimension.

#include "instep/lower/lowering.h"

namespace instep::lower {
namespace {

Value sum_within_slices(Value x, Value length, int64_t dim) {
  require_float(x);
  const Dims others = other_dims(x.rank(), {dim});
  const Value total = keep_dims(reduce_sum(x, others), others);
  require(length.shape() == total.shape(), "the lengths do not match");
  return total;
}

Values weight_norm(Value direction, Value length, int64_t dim) {
  require_same_dtype({direction, length});
  const Value v = widened(direction);
  const Value norm = sqrt(sum_within_slices(v * v, length, dim));
  return {convert(context().seal(v * (widened(length) / norm)), direction.dtype()), norm};
}

Values weight_norm_backward(Value grad, Value direction, Value length, Value norm, int64_t dim) {
  const Value unit = widened(direction) / norm;
  const Value along = sum_within_slices(widened(grad) * unit, length, dim);
  const Value across = (widened(grad) - unit * along) * (widened(length) / norm);
  return {convert(context().seal(across), direction.dtype()), convert(along, length.dtype())};
}

INSTEP_LOWER("_weight_norm_interface", weight_norm);
INSTEP_LOWER("_weight_norm_interface_backward", weight_norm_backward);

}  // namespace
}  // namespace instep::lower
