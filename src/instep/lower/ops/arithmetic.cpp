#include "instep/hlo/loop.h"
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

// XLA's power of integers heeds only the low bits of the exponent.
Value raised(Value base, Value exponent) {
  if (is_float(base.dtype())) return power(base, exponent);
  base = broadcast_to(base, broadcast_shapes(base.shape(), exponent.shape()));
  const Values powers = while_loop(
      {full_like(base, 1), base, abs(exponent)},
      [](const Values& x) { return reduce_max(x[2] > 0, dim_range(0, x[2].rank())); },
      [](const Values& x) -> Values {
        return {x[0] * select(equal(x[2] & 1, 1), x[1], 1), x[1] * x[1], x[2] >> 1};
      });
  return select((exponent < 0) & not_equal(abs(base), 1), 0, powers[0]);
}

Value pow_number(Value x, const Exponent& exponent) {
  const std::optional<double> known = exponent.constant();
  if (!is_float(x.dtype()) && !(known >= 0)) {
    return raised(x, exponent.to(x.dtype(), Range{.low = 0}));
  }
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

// Zero for NaN, unlike StableHLO's.
Value signum(Value x) {
  return x.dtype() == DType::kBool ? x : convert(x > 0, x.dtype()) - convert(x < 0, x.dtype());
}

template <bool kMax>
Value skipping_nan(Value a, Value b) {
  return select(is_nan(a), b, select(is_nan(b), a, kMax ? maximum(a, b) : minimum(a, b)));
}

Value nan_to_num(Value x, std::optional<double> nan, std::optional<double> positive,
                 std::optional<double> negative) {
  if (!is_float(x.dtype())) return x;
  const double largest = range_of(x.dtype()).high;
  const Value infinity = highest(context(), x.dtype());
  const Value bounded = select(equal(x, infinity), positive.value_or(largest),
                               select(equal(x, -infinity), negative.value_or(-largest), x));
  return select(is_nan(x), nan.value_or(0), bounded);
}

Value heaviside(Value x, Value at_zero) {
  require_same_dtype({context().tensor(0), context().tensor(1)});
  return select(equal(x, 0), at_zero, convert(x > 0, x.dtype()));
}

Value sign_bit(Value x) {
  if (!is_float(x.dtype())) return x < 0;
  x = widened(x);
  return bitcast(x, x.dtype() == DType::kF64 ? DType::kI64 : DType::kI32) < 0;
}

INSTEP_POINTWISE_BINARY("add", kArithmetic,
                        [](Value a, Value b, const Number& alpha) { return a + times(b, alpha); });
INSTEP_POINTWISE_BINARY("sub", kArithmetic, subtract);
INSTEP_POINTWISE_BINARY("rsub", kArithmetic, [](Value a, Value b, const Number& alpha) {
  return subtract(b, a, alpha);
});
INSTEP_POINTWISE_BINARY("mul", kArithmetic, [](Value a, Value b) { return a * b; });
INSTEP_POINTWISE("addcmul", kArithmetic,
                 [](Value x, Value a, Value b, Value scale) { return x + scale * a * b; });
INSTEP_POINTWISE("addcdiv", kFloatOnly,
                 [](Value x, Value a, Value b, Value scale) { return x + divide(scale * a, b); });
INSTEP_POINTWISE_BINARY("lerp", kFloatOnly, lerp);
INSTEP_POINTWISE("pow.Tensor_Scalar", kArithmetic, pow_number);
INSTEP_POINTWISE("pow.Tensor_Tensor", kArithmetic, raised);
INSTEP_POINTWISE("pow.Scalar", kArithmetic, raised);

INSTEP_POINTWISE("neg", kExact, [](Value x) { return -x; });
INSTEP_POINTWISE("abs", kExact, [](Value x) { return abs(x); });
INSTEP_POINTWISE("sign", kExact, signum);
INSTEP_POINTWISE("sgn", kExact, signum);
INSTEP_POINTWISE("maximum", kExact, [](Value a, Value b) { return maximum(a, b); });
INSTEP_POINTWISE("minimum", kExact, [](Value a, Value b) { return minimum(a, b); });
INSTEP_POINTWISE("clamp", kExact, clamp_between);
INSTEP_POINTWISE("clamp.Tensor", kExact, clamp_between);
INSTEP_POINTWISE("clamp_min", kExact, [](Value x, Value low) { return maximum(x, low); });
INSTEP_POINTWISE("clamp_max", kExact, [](Value x, Value high) { return minimum(x, high); });

INSTEP_POINTWISE("clamp_min.Tensor", kExact, [](Value x, Value low) { return maximum(x, low); });
INSTEP_POINTWISE("clamp_max.Tensor", kExact, [](Value x, Value high) { return minimum(x, high); });
INSTEP_POINTWISE("fmax", kExact, skipping_nan<true>);
INSTEP_POINTWISE("fmin", kExact, skipping_nan<false>);
INSTEP_POINTWISE("nan_to_num", kExact, nan_to_num);
INSTEP_POINTWISE("heaviside", kExact, heaviside);
INSTEP_POINTWISE("signbit", kExact, sign_bit);
INSTEP_POINTWISE("copysign.Tensor", kToFloat,
                 [](Value x, Value y) { return select(sign_bit(y), -abs(x), abs(x)); });

// The interpreter widens halves, so theirs is a step among integers that are in the same order.
Value next_after(Value from, Value to) {
  if (!is_half(from.dtype())) return binary("chlo.next_after", from, to);
  constexpr int kSign = -0x8000;
  const auto rank_of = [](Value x) {
    const Value bits = convert(bitcast(x, DType::kI16), DType::kI32);
    return select(bits < 0, kSign - bits, bits);
  };
  const Value rank = rank_of(from);
  const Value next = rank + select(rank < rank_of(to), scalar_like(rank, 1), -1);
  const Value bits = select((next < 0) | (rank < 0), kSign - next, next);
  const Value moved =
      select(equal(rank, rank_of(to)), to, bitcast(convert(bits, DType::kI16), to.dtype()));
  return select(not_equal(from, from), from, select(not_equal(to, to), to, moved));
}

INSTEP_POINTWISE("nextafter", kExact, next_after);

}  // namespace
}  // namespace instep::lower
