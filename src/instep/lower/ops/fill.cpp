// Ops that give a tensor values which do not depend on its old ones.

#include <cmath>

#include <c10/core/DefaultDtype.h>

#include "instep/lower/lowering.h"

namespace instep::lower {
namespace {

Value copy(Value destination, Value source) {
  return broadcast_to(convert(source, destination.dtype()), destination.shape());
}

Value arange(const c10::Scalar& start, const c10::Scalar& end, const c10::Scalar& step,
             std::optional<DType> dtype) {
  const bool is_whole = start.isIntegral(true) && end.isIntegral(true) && step.isIntegral(true);
  const DType result =
      dtype.value_or(is_whole ? DType::kI64 : dtype_of(c10::get_default_dtype_as_scalartype()));
  const double count = std::ceil((end.toDouble() - start.toDouble()) / step.toDouble());
  require(std::isfinite(count) && (end.toDouble() - start.toDouble()) * step.toDouble() >= 0,
          "an endless range");
  require(result != DType::kBool && (is_whole || is_float(result)), "a range of ", result);
  const DType computed = is_whole ? DType::kI64 : DType::kF64;
  const Value index = iota(context(), {computed, {static_cast<int64_t>(count)}}, 0);
  return convert(
      Number(context(), start, -1).to(computed) + index * Number(context(), step, -1).to(computed),
      result);
}

INSTEP_LOWER("copy_", copy);
INSTEP_LOWER("zero_", [](Value x) { return full_like(x, 0); });
INSTEP_LOWER("fill_.Scalar",
             [](Value x, const Number& value) { return copy(x, value.to(x.dtype())); });
INSTEP_LOWER("fill_.Tensor", [](Value x, Value value) {
  require(value.rank() == 0, "fill_ takes one value");
  return copy(x, value);
});
INSTEP_LOWER("arange.start_step", arange);
INSTEP_LOWER("arange.start",
             [](const c10::Scalar& start, const c10::Scalar& end, std::optional<DType> dtype) {
               return arange(start, end, 1, dtype);
             });
INSTEP_LOWER("arange", [](const c10::Scalar& end, std::optional<DType> dtype) {
  return arange(0, end, 1, dtype);
});

}  // namespace
}  // namespace instep::lower
