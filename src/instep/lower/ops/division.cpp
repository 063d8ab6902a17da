// Quotients, remainders and rounding.

#include "instep/hlo/loop.h"
#include "instep/lower/pointwise.h"

namespace instep::lower {
namespace {

Value truncate(Value x) { return select(x < 0, ceil(x), floor(x)); }

// The rounding ops leave integers alone.
template <Value (*kRound)(Value)>
Value rounded(Value x) {
  return is_integer(x.dtype()) ? x : kRound(x);
}

Value round_to_decimals(Value x, int64_t decimals) {
  const Value scale = scalar_like(x, std::pow(10.0, std::abs(decimals)));
  return decimals < 0 ? round_to_even(divide(x, scale)) * scale
                      : divide(round_to_even(x * scale), scale);
}

// XLA would give -1 in silence.
void check_divisor(Value b) {
  if (is_integer(b.dtype())) context().check_values(not_equal(b, 0), "ZeroDivisionError");
}

Value needs_borrow(Value rest, Value b) { return not_equal(rest, 0) & not_equal(rest < 0, b < 0); }

// Python's, which takes the sign of `b`.
Value remainder(Value a, Value b) {
  check_divisor(b);
  const Value rest = a % b;
  return select(needs_borrow(rest, b), rest + b, rest);
}

Value c_remainder(Value a, Value b) {
  check_divisor(b);
  return a % b;
}

// Python's. Flooring a rounded quotient would be one too high just below a whole number.
Value floor_divide(Value a, Value b) {
  check_divisor(b);
  const Value rest = a % b;
  const Value borrow = convert(needs_borrow(rest, b), a.dtype());
  if (!is_float(a.dtype())) return a / b - borrow;
  const Value whole = round_to_even(divide(a - rest, b) - borrow);
  return select(equal(b, 0), a / b, select(equal(whole, 0), sign(a / b) * 0, whole));
}

Value divide_and_round(Value a, Value b, const std::string& mode) {
  if (mode == "floor") return floor_divide(a, b);
  require(mode == "trunc", "an unknown rounding mode");
  check_divisor(b);
  return is_float(a.dtype()) ? truncate(divide(a, b)) : a / b;
}

Lowering division_with_mode() {
  Lowering exact = pointwise_of(Promotion::kToFloat, divide);
  return {.build =
              [exact](Context& context) {
                if (context.arguments().values[2].isNone()) return exact.build(context);
                return pointwise_of(Promotion::kArithmetic, divide_and_round).build(context);
              },
          .roles = exact.roles};
}

// Euclid's algorithm, on all elements at once.
Value gcd(Value a, Value b) {
  require(is_integer(a.dtype()), "expected integers");
  const Shape shape = broadcast_shapes(a.shape(), b.shape());
  return while_loop(
      {broadcast_to(abs(a), shape), broadcast_to(abs(b), shape)},
      [](const Values& x) { return reduce_max(not_equal(x[1], 0), dim_range(0, x[1].rank())); },
      [](const Values& x) -> Values {
        const Value is_done = equal(x[1], 0);
        return {select(is_done, x[0], x[1]), select(is_done, 0, x[0] % x[1])};
      })[0];
}

INSTEP_POINTWISE_BINARY("div", kToFloat, divide);
INSTEP_DECLARE_LOWERING("div.Tensor_mode", division_with_mode());
INSTEP_POINTWISE("floor_divide", kArithmetic, floor_divide);
INSTEP_POINTWISE("floor_divide_.Tensor", kArithmetic, floor_divide);
INSTEP_POINTWISE_BINARY("remainder", kArithmetic, remainder);
INSTEP_POINTWISE("remainder.Scalar_Tensor", kArithmetic, remainder);
INSTEP_POINTWISE_BINARY("fmod", kArithmetic, c_remainder);
INSTEP_POINTWISE("reciprocal", kToFloat, [](Value x) { return 1 / x; });
INSTEP_POINTWISE("gcd", kExact, gcd);
INSTEP_POINTWISE("lcm", kExact,
                 [](Value a, Value b) { return abs(a / maximum(gcd(a, b), 1) * b); });

INSTEP_POINTWISE("floor", kExact, rounded<floor>);
INSTEP_POINTWISE("ceil", kExact, rounded<ceil>);
INSTEP_POINTWISE("round", kExact, rounded<round_to_even>);
INSTEP_POINTWISE("round.decimals", kFloatOnly, round_to_decimals);
INSTEP_POINTWISE("trunc", kExact, rounded<truncate>);
INSTEP_POINTWISE("frac", kFloatOnly, [](Value x) { return x - truncate(x); });

}  // namespace
}  // namespace instep::lower
