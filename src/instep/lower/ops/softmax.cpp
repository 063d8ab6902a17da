#include "instep/lower/ops/softmax.h"

#include "instep/lower/kernel.h"

namespace instep::lower {

Softmax::Softmax(Value x, const Dims& dims, bool masked_rows_are_zero)
    : peak(keep_dims(reduce_max(x, dims), dims)) {
  const Value is_masked = equal(peak, lowest(context(), x.dtype()));
  if (masked_rows_are_zero) peak = select(is_masked, 0, peak);
  shifted = x - peak;
  total = keep_dims(reduce_sum(exp(shifted), dims), dims);
  if (masked_rows_are_zero) total = select(is_masked, 1, total);
}

namespace {

Dims along(Value x, int64_t dim) {
  require_float(x);
  dim = wrap_dim(dim, x.rank());
  return x.rank() == 0 ? Dims{} : Dims{dim};
}

// The kernels work on rows.
bool suits_kernel(const Values& operands, const Dims& dims) {
  return dims == Dims{operands[0].rank() - 1} && suits_cpu_kernel(operands);
}

template <bool kLog>
Value softmax(Value x, int64_t dim, bool half_to_float) {
  require(!half_to_float, "a conversion to float");
  const Dims dims = along(x, dim);
  if (suits_kernel({x}, dims)) {
    return call_cpu_kernel(kLog ? "log_softmax" : "softmax", rule_for_rows(x, 1, 1), {x},
                           {x.type()})[0];
  }
  const Softmax pieces(widened(x), dims, /*masked_rows_are_zero=*/false);
  return convert(context().seal(kLog ? pieces.log_probabilities() : pieces.probabilities()),
                 x.dtype());
}

Value safe_softmax(Value x, int64_t dim, std::optional<DType> dtype) {
  x = convert(x, dtype.value_or(x.dtype()));
  const Dims dims = along(x, dim);
  const Value is_masked = equal(keep_dims(reduce_max(x, dims), dims), lowest(context(), x.dtype()));
  return select(is_masked, 0, softmax<false>(x, dim, false));
}

template <bool kLog>
Value softmax_backward(Value grad, Value y, int64_t dim, DType dtype) {
  require(grad.type() == y.type() && dtype == y.dtype(), "the gradient does not match");
  const Dims dims = along(y, dim);
  if (suits_kernel({grad, y}, dims)) {
    return call_cpu_kernel(kLog ? "log_softmax_backward" : "softmax_backward",
                           rule_for_rows(y, 2, 1), {grad, y}, {y.type()})[0];
  }
  grad = widened(grad);
  y = widened(y);
  const Value total = keep_dims(reduce_sum(kLog ? grad : grad * y, dims), dims);
  return convert(context().seal(kLog ? grad - exp(y) * total : y * (grad - total)), dtype);
}

INSTEP_LOWER("_softmax", softmax<false>);
INSTEP_LOWER("_log_softmax", softmax<true>);
INSTEP_LOWER("_safe_softmax", safe_softmax);
INSTEP_LOWER("_softmax_backward_data", softmax_backward<false>);
INSTEP_LOWER("_log_softmax_backward_data", softmax_backward<true>);

}  // namespace
}  // namespace instep::lower
