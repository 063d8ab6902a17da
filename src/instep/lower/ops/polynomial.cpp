// The orthogonal polynomials, each by its recurrence. Every element may have a degree of its own.

#include "instep/hlo/loop.h"
#include "instep/lower/pointwise.h"

namespace instep::lower {
namespace {

// Each degree is one round of a loop.
constexpr int kHighestDegree = 100'000;

// The polynomial of degree k + 1, from those of degrees k and k - 1.
using Recurrence = Value (*)(Value x, Value k, Value last, Value before);

// `linear` is the polynomial of degree 1. A negative degree gives zero.
Value evaluate(Value x, Value n, Value linear, Recurrence next) {
  const Shape shape = broadcast_shapes(x.shape(), n.shape());
  context().check_values(~(n > kHighestDegree),
                         text("the degree must be at most ", kHighestDegree, "."));
  const Value degree = broadcast_to(convert(clamp(n, -1, kHighestDegree), DType::kI64), shape);
  linear = broadcast_to(linear, shape);
  const Values state = for_loop(
      reduce_max(degree, dim_range(0, degree.rank())), {full_like(linear, 1), linear, x, degree},
      [next](Value i, const Values& now) -> Values {
        const Value goes_on = i < now[3];
        const Value after = next(now[2], convert(i + 1, now[2].dtype()), now[1], now[0]);
        return {select(goes_on, now[1], now[0]), after, now[2], now[3]};
      });
  return select(degree < 0, 0, state[0]);
}

// The four kinds differ in their linear polynomials alone.
template <int kSlope, int kIntercept, bool kShifted>
Value chebyshev(Value x, Value n) {
  if (kShifted) x = 2 * x - 1;
  return evaluate(
      x, n, kSlope * x + kIntercept,
      [](Value x, Value /*k*/, Value last, Value before) { return 2 * x * last - before; });
}

template <int kScale>
Value hermite(Value x, Value n) {
  return evaluate(x, n, kScale * x, [](Value x, Value k, Value last, Value before) {
    return kScale * (x * last - k * before);
  });
}

Value laguerre(Value x, Value n) {
  return evaluate(x, n, 1 - x, [](Value x, Value k, Value last, Value before) {
    return ((2 * k + 1 - x) * last - k * before) / (k + 1);
  });
}

Value legendre(Value x, Value n) {
  return evaluate(x, n, x, [](Value x, Value k, Value last, Value before) {
    return ((2 * k + 1) * x * last - k * before) / (k + 1);
  });
}

INSTEP_POINTWISE("special_chebyshev_polynomial_t", kToFloat, chebyshev<1, 0, false>);
INSTEP_POINTWISE("special_chebyshev_polynomial_u", kToFloat, chebyshev<2, 0, false>);
INSTEP_POINTWISE("special_chebyshev_polynomial_v", kToFloat, chebyshev<2, -1, false>);
INSTEP_POINTWISE("special_chebyshev_polynomial_w", kToFloat, chebyshev<2, 1, false>);
INSTEP_POINTWISE("special_shifted_chebyshev_polynomial_t", kToFloat, chebyshev<1, 0, true>);
INSTEP_POINTWISE("special_shifted_chebyshev_polynomial_u", kToFloat, chebyshev<2, 0, true>);
INSTEP_POINTWISE("special_shifted_chebyshev_polynomial_v", kToFloat, chebyshev<2, -1, true>);
INSTEP_POINTWISE("special_shifted_chebyshev_polynomial_w", kToFloat, chebyshev<2, 1, true>);
INSTEP_POINTWISE("special_hermite_polynomial_h", kToFloat, hermite<2>);
INSTEP_POINTWISE("special_hermite_polynomial_he", kToFloat, hermite<1>);
INSTEP_POINTWISE("special_laguerre_polynomial_l", kToFloat, laguerre);
INSTEP_POINTWISE("special_legendre_polynomial_p", kToFloat, legendre);

}  // namespace
}  // namespace instep::lower
