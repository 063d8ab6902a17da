// Ops that give a tensor values which do not depend on its old ones.

#include <cmath>

#include <c10/core/DefaultDtype.h>

#include "instep/lower/arrays.h"

namespace instep::lower {
namespace {

Value copy(Value destination, Value source) {
  return broadcast_to(convert(source, destination.dtype()), destination.shape());
}

DType default_float() { return dtype_of(c10::get_default_dtype_as_scalartype()); }

Value eye(int64_t rows, int64_t columns, std::optional<DType> dtype) {
  return convert(equal(places({rows, columns}, 0), places({rows, columns}, 1)),
                 dtype.value_or(default_float()));
}

// In float64, and from the nearer end, so that both ends are exact.
Value evenly_spaced(Value start, Value end, int64_t count) {
  const Value index = iota(context(), {DType::kF64, {count}}, 0);
  if (count == 1) return flatten(start);
  const Value step = (end - start) / (count - 1);
  return select(index < count / 2, start + step * index, end - step * (count - 1 - index));
}

Value linspace(const Number& start, const Number& end, int64_t count, std::optional<DType> dtype) {
  const DType result = dtype.value_or(default_float());
  require(result != DType::kBool, "a range of bools");
  const auto wide = [&](const Number& x) { return convert(x.to(result), DType::kF64); };
  return convert(evenly_spaced(wide(start), wide(end), count), result);
}

Value logspace(const Number& start, const Number& end, int64_t count, const Number& base,
               std::optional<DType> dtype) {
  const DType result = dtype.value_or(default_float());
  require(is_float(result), "expected floats");
  const Value exponents = evenly_spaced(start.to(DType::kF64), end.to(DType::kF64), count);
  return convert(power(base.to(DType::kF64), exponents), result);
}

Value arange(const c10::Scalar& start, const c10::Scalar& end, const c10::Scalar& step,
             std::optional<DType> dtype) {
  const bool is_whole = start.isIntegral(true) && end.isIntegral(true) && step.isIntegral(true);
  const DType result = dtype.value_or(is_whole ? DType::kI64 : default_float());
  // A long double holds every int64.
  const long double span = is_whole ? static_cast<long double>(end.toLong()) - start.toLong()
                                    : end.toDouble() - start.toDouble();
  const double count = std::ceil(static_cast<double>(span) / step.toDouble());
  require(std::isfinite(count) && span * step.toDouble() >= 0, "an endless range");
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
INSTEP_LOWER("eye.m", eye);
INSTEP_LOWER("eye",
             [](int64_t size, std::optional<DType> dtype) { return eye(size, size, dtype); });
INSTEP_LOWER("linspace", linspace);
INSTEP_LOWER("logspace", logspace);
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
