// The elementary and special functions.

#include <limits>
#include <numbers>

#include "instep/lower/ops/exponential.h"
#include "instep/lower/ops/library.h"
#include "instep/lower/pointwise.h"

namespace instep::lower {
namespace {

using std::numbers::pi;
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// x * logarithm, where a zero x beats an infinite logarithm.
Value times_log(Value x, Value y, Value logarithm) {
  return select(equal(x, 0) & ~is_nan(y), 0, x * logarithm);
}

// Exact at the base's powers, since programs take its floor.
template <int kBase>
Value logarithm(Value x) {
  const Value y = log(x) / std::log(kBase);
  return select(equal(power(kBase, round_to_even(y)), x), round_to_even(y), y);
}

Value hypot(Value a, Value b) {
  const Value large = maximum(abs(a), abs(b));
  const Value ratio = select(equal(large, 0), 0, minimum(abs(a), abs(b)) / large);
  return select(equal(abs(a), kInfinity) | equal(abs(b), kInfinity), kInfinity,
                large * sqrt(1 + ratio * ratio));
}

Value logit(Value x, const std::optional<Number>& epsilon) {
  if (epsilon) {
    const Value low = epsilon->to(x.dtype());
    x = select(low < 0, x, select(x < low, low, minimum(x, 1 - low)));
  }
  return log(x / (1 - x));
}

Value logit_backward(Value grad, Value x, const std::optional<Number>& epsilon) {
  const Value slope = grad / (x * (1 - x));
  const Value low = epsilon ? epsilon->to(x.dtype()) : scalar_like(x, -1);
  return select(low < 0, select((x < 0) | (x > 1), kNan, slope),
                select((x < low) | (x > 1 - low), 0, slope));
}

Value digamma(Value x) { return select(equal(x, 0), -1 / x, unary("chlo.digamma", x)); }

// I0(x) / exp(|x|), by its series up to 20, and by its asymptotic one beyond.
Value scaled_bessel_i0(Value x) {
  x = abs(x);
  Value near = full_like(x, 1);
  for (int k = 45; k > 0; --k) near = 1 + near * (x * x) * (0.25 / (k * k));
  Value far = full_like(x, 1);
  for (int k = 20; k > 0; --k) far = 1 + far / x * ((2 * k - 1) * (2 * k - 1) / (8.0 * k));
  return select(x < 20, near * exp(-x), far * rsqrt(2 * pi * x));
}

Value bessel_i0(Value x) { return scaled_bessel_i0(x) * exp(abs(x)); }
Value bessel_i1(Value x) { return unary("chlo.bessel_i1e", x) * exp(abs(x)); }

// exp(x^2) erfc(x), by Laplace's continued fraction where the two factors would leave their range.
Value scaled_erfc(Value x) {
  Value fraction = x;
  for (int k = 24; k > 0; --k) fraction = x + (k / 2.0) / fraction;
  return select(x < 4, exp(x * x) * unary("chlo.erfc", x), std::numbers::inv_sqrtpi / fraction);
}

Value log_of_normal_share(Value x) {
  const Value t = x / std::numbers::sqrt2;
  return select(x < -1, log(scaled_erfc(-t) / 2) - t * t, log1p(-unary("chlo.erfc", t) / 2));
}

#define INSTEP_POINTWISE_OFF_CPU(name, formula) \
  INSTEP_DECLARE_LOWERING(name, off_the_cpu(pointwise_of(Promotion::kToFloat, formula)))

INSTEP_POINTWISE_OFF_CPU("i0", bessel_i0);
INSTEP_POINTWISE_OFF_CPU("special_i0e", scaled_bessel_i0);
INSTEP_POINTWISE_OFF_CPU("special_modified_bessel_i0", bessel_i0);
INSTEP_POINTWISE_OFF_CPU("special_modified_bessel_i1", bessel_i1);
INSTEP_POINTWISE_OFF_CPU("special_erfcx", scaled_erfc);
INSTEP_POINTWISE_OFF_CPU("special_log_ndtr", log_of_normal_share);

INSTEP_POINTWISE("sqrt", kToFloat, [](Value x) { return sqrt(x); });
INSTEP_POINTWISE("rsqrt", kToFloat, [](Value x) { return rsqrt(x); });
INSTEP_POINTWISE("hypot", kFloatOnly, hypot);

INSTEP_POINTWISE("exp", kToFloat, [](Value x) { return exp(x); });
INSTEP_POINTWISE("exp2", kToFloat, [](Value x) { return power(2, x); });
INSTEP_POINTWISE("expm1", kToFloat, [](Value x) { return expm1(x); });
INSTEP_POINTWISE("log", kToFloat, [](Value x) { return log(x); });
INSTEP_POINTWISE("log2", kToFloat, logarithm<2>);
INSTEP_POINTWISE("log10", kToFloat, logarithm<10>);
INSTEP_POINTWISE("log1p", kToFloat, [](Value x) { return log1p(x); });
INSTEP_POINTWISE("logaddexp", kFloatOnly, log_add_exp);
INSTEP_POINTWISE("logaddexp2", kFloatOnly, [](Value a, Value b) {
  return log_add_exp(a * std::numbers::ln2, b * std::numbers::ln2) * std::numbers::log2e;
});
INSTEP_POINTWISE("xlogy.Tensor", kToFloat,
                 [](Value x, Value y) { return times_log(x, y, log(y)); });
INSTEP_POINTWISE("special_xlog1py", kToFloat,
                 [](Value x, Value y) { return times_log(x, y, log1p(y)); });
INSTEP_POINTWISE("special_entr", kToFloat,
                 [](Value x) { return select(x < 0, -kInfinity, times_log(-x, x, log(x))); });
INSTEP_POINTWISE("logit", kToFloat, logit);
INSTEP_POINTWISE("logit_backward", kFloatOnly, logit_backward);

INSTEP_POINTWISE("sin", kToFloat, [](Value x) { return sin(x); });
INSTEP_POINTWISE("cos", kToFloat, [](Value x) { return cos(x); });
INSTEP_POINTWISE("tan", kToFloat, [](Value x) { return unary("stablehlo.tan", x); });
INSTEP_POINTWISE("asin", kToFloat, [](Value x) { return unary("chlo.asin", x); });
INSTEP_POINTWISE("acos", kToFloat, [](Value x) { return unary("chlo.acos", x); });
INSTEP_POINTWISE("atan", kToFloat, [](Value x) { return atan2(x, 1); });
INSTEP_POINTWISE("atan2", kToFloat, [](Value y, Value x) { return atan2(y, x); });
INSTEP_POINTWISE("sinh", kToFloat, [](Value x) { return unary("chlo.sinh", x); });
INSTEP_POINTWISE("cosh", kToFloat, [](Value x) { return unary("chlo.cosh", x); });
INSTEP_POINTWISE("asinh", kToFloat, [](Value x) { return unary("chlo.asinh", x); });
INSTEP_POINTWISE("acosh", kToFloat, [](Value x) { return unary("chlo.acosh", x); });
INSTEP_POINTWISE("atanh", kToFloat, [](Value x) { return unary("chlo.atanh", x); });
INSTEP_POINTWISE("sinc", kToFloat,
                 [](Value x) { return select(equal(x, 0), 1, sin(pi * x) / (pi * x)); });
INSTEP_POINTWISE("special_spherical_bessel_j0", kToFloat, [](Value x) {
  return select(equal(x, 0), 1, select(equal(abs(x), kInfinity), 0, sin(x) / x));
});
INSTEP_POINTWISE("angle", kToFloat,
                 [](Value x) { return select(is_nan(x), x, convert(x < 0, x.dtype()) * pi); });

INSTEP_POINTWISE("erf", kToFloat, [](Value x) { return erf(x); });
INSTEP_POINTWISE("erfc", kToFloat, [](Value x) { return unary("chlo.erfc", x); });
INSTEP_POINTWISE("erfinv", kToFloat, [](Value x) { return unary("chlo.erf_inv", x); });
INSTEP_POINTWISE("lgamma", kToFloat, [](Value x) { return unary("chlo.lgamma", x); });
INSTEP_POINTWISE("digamma", kToFloat, digamma);
INSTEP_POINTWISE("special_i1e", kToFloat, [](Value x) { return unary("chlo.bessel_i1e", x); });
INSTEP_POINTWISE("special_i1", kToFloat, bessel_i1);

}  // namespace
}  // namespace instep::lower
