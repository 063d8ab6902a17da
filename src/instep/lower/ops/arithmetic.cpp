#include <numbers>

#include "instep/lower/pointwise.h"

namespace instep::lower {
namespace {

Value times(Value x, const Number& alpha) {
  if (alpha.constant() == 1) return x;
  require(is_float(x.dtype()) || !c10::isFloatingType(alpha.type()), "a float alpha for integers");
  require(x.dtype() == DType::kBool || alpha.type() != c10::kBool, "a bool alpha for numbers");
  return x * alpha.to(x.dtype());
}

void require_no_bools() {
  for (const c10::IValue& value : context().arguments().values) {
    require(!value.isBool() && (!value.isTensor() || value.toTensor().scalar_type() != c10::kBool),
            "bools cannot be subtracted");
  }
}

Value subtract(Value a, Value b, const Number& alpha) {
  require_no_bools();
  return a - times(b, alpha);
}

// XLA would turn a division by a scalar into a product with its rounded reciprocal.
Value divide(Value a, Value b) {
  return a / context().seal(broadcast_to(b, broadcast_shapes(a.shape(), b.shape())));
}

Value pow_number(Value x, const Exponent& exponent) {
  const std::optional<double> known = exponent.constant();
  require(is_float(x.dtype()) || known >= 0, "only small powers of integers");
  if (known == 0) return full_like(x, 1);
  if (known == 1) return x;
  if (known == 2) return x * x;
  if (known == 3) return x * x * x;
  if (known == 4) return (x * x) * (x * x);
  if (known == 0.5) return sqrt(x);
  if (known == -0.5) return rsqrt(x);
  if (known == -1) return 1 / x;
  if (known == -2) return 1 / (x * x);
  return power(x, exponent.to(x.dtype()));
}

// From the nearer end, so that a weight of 1 gives `end` exactly.
Value lerp(Value start, Value end, Value weight) {
  const Value is_near = abs(weight) < 0.5;
  return select(is_near, start, end) + select(is_near, weight, weight - 1) * (end - start);
}

Value clamp_between(Value x, Value low, Value high) {
  require(low || high, "clamp needs a bound");
  require(x.dtype() != DType::kBool, "bools cannot be clamped");
  if (low) x = maximum(x, low);
  return high ? minimum(x, high) : x;
}

// The rounding ops leave integers alone.
template <Value (*kRound)(Value)>
Value rounded(Value x) {
  return is_integer(x.dtype()) ? x : kRound(x);
}

// Zero for NaN, unlike StableHLO's.
Value signum(Value x) { return convert(x > 0, x.dtype()) - convert(x < 0, x.dtype()); }

Value truncate(Value x) { return select(x < 0, ceil(x), floor(x)); }

INSTEP_POINTWISE_BINARY("add", kArithmetic,
                        [](Value a, Value b, const Number& alpha) { return a + times(b, alpha); });
INSTEP_POINTWISE_BINARY("sub", kArithmetic, subtract);
INSTEP_POINTWISE_BINARY("rsub", kArithmetic, [](Value a, Value b, const Number& alpha) {
  return subtract(b, a, alpha);
});
INSTEP_POINTWISE_BINARY("mul", kArithmetic, [](Value a, Value b) { return a * b; });
INSTEP_POINTWISE_BINARY("div", kToFloat, divide);
INSTEP_POINTWISE("addcmul", kArithmetic,
                 [](Value x, Value a, Value b, Value scale) { return x + scale * a * b; });
INSTEP_POINTWISE("addcdiv", kFloatOnly,
                 [](Value x, Value a, Value b, Value scale) { return x + divide(scale * a, b); });
INSTEP_POINTWISE_BINARY("lerp", kFloatOnly, lerp);
INSTEP_POINTWISE("pow.Tensor_Scalar", kArithmetic, pow_number);
INSTEP_POINTWISE("pow.Tensor_Tensor", kFloatOnly, [](Value a, Value b) { return power(a, b); });
INSTEP_POINTWISE("pow.Scalar", kFloatOnly, [](Value a, Value b) { return power(a, b); });

INSTEP_POINTWISE("neg", kExact, [](Value x) { return -x; });
INSTEP_POINTWISE("abs", kExact, [](Value x) { return abs(x); });
INSTEP_POINTWISE("sign", kExact, signum);
INSTEP_POINTWISE("sgn", kExact, signum);
INSTEP_POINTWISE("floor", kExact, rounded<floor>);
INSTEP_POINTWISE("ceil", kExact, rounded<ceil>);
INSTEP_POINTWISE("round", kExact, rounded<round_to_even>);
INSTEP_POINTWISE("trunc", kExact, rounded<truncate>);
INSTEP_POINTWISE("maximum", kExact, [](Value a, Value b) { return maximum(a, b); });
INSTEP_POINTWISE("minimum", kExact, [](Value a, Value b) { return minimum(a, b); });
INSTEP_POINTWISE("clamp", kExact, clamp_between);
INSTEP_POINTWISE("clamp.Tensor", kExact, clamp_between);
INSTEP_POINTWISE("clamp_min", kExact, [](Value x, Value low) { return maximum(x, low); });
INSTEP_POINTWISE("clamp_max", kExact, [](Value x, Value high) { return minimum(x, high); });

INSTEP_POINTWISE("reciprocal", kToFloat, [](Value x) { return 1 / x; });
INSTEP_POINTWISE("sqrt", kToFloat, [](Value x) { return sqrt(x); });
INSTEP_POINTWISE("rsqrt", kToFloat, [](Value x) { return rsqrt(x); });
INSTEP_POINTWISE("exp", kToFloat, [](Value x) { return exp(x); });
INSTEP_POINTWISE("expm1", kToFloat, [](Value x) { return expm1(x); });
INSTEP_POINTWISE("log", kToFloat, [](Value x) { return log(x); });
INSTEP_POINTWISE("log2", kToFloat, [](Value x) { return log(x) * std::numbers::log2e; });
INSTEP_POINTWISE("log10", kToFloat, [](Value x) { return log(x) * std::numbers::log10e; });
INSTEP_POINTWISE("log1p", kToFloat, [](Value x) { return log1p(x); });
INSTEP_POINTWISE("sin", kToFloat, [](Value x) { return sin(x); });
INSTEP_POINTWISE("cos", kToFloat, [](Value x) { return cos(x); });
INSTEP_POINTWISE("erf", kToFloat, [](Value x) { return erf(x); });

}  // namespace
}  // namespace instep::lower
