#pragma once

#include <concepts>

#include "instep/hlo/builder.h"

namespace instep::hlo {

// Constants are scalars; the ops below broadcast them.
Value constant(Builder& builder, DType dtype, double value);
Value integer_constant(Builder& builder, DType dtype, int64_t value);
// The ends of a dtype's order: the infinities, for floats.
Value lowest(Builder& builder, DType dtype);
Value highest(Builder& builder, DType dtype);
// A constant of the dtype of `x`.
Value scalar_like(Value x, double value);
Value full_like(Value x, double value);

// To bool, anything but zero is true.
Value convert(Value x, DType dtype);
// Between widths, the last dimension holds the narrow parts of a wide element.
Value bitcast(Value x, DType dtype);

// An operand of a binary op: a value, or a literal that takes the other operand's dtype.
class Operand {
 public:
  // NOLINTBEGIN(google-explicit-constructor): formulas mix the two freely.
  Operand(Value value) : value_(value) {}
  template <class T>
    requires std::integral<T> || std::floating_point<T>
  Operand(T literal) : literal_(static_cast<double>(literal)) {}
  // NOLINTEND(google-explicit-constructor)

  Value beside(const Operand& other) const {
    return value_ ? value_ : scalar_like(other.value_, literal_);
  }

 private:
  Value value_;
  double literal_ = 0;
};

// `name` is the whole name of an op whose result has its operands' type.
Value unary(std::string_view name, Value x);
// Operands share a dtype, and broadcast as in NumPy.
Value binary(std::string_view name, Operand a, Operand b);
Value compare(std::string_view direction, Operand a, Operand b);
Value select(Value condition, Operand if_true, Operand if_false);

inline Value operator+(Operand a, Operand b) { return binary("stablehlo.add", a, b); }
inline Value operator-(Operand a, Operand b) { return binary("stablehlo.subtract", a, b); }
inline Value operator*(Operand a, Operand b) { return binary("stablehlo.multiply", a, b); }
inline Value operator/(Operand a, Operand b) { return binary("stablehlo.divide", a, b); }
// Takes the sign of `a`, as in C.
inline Value operator%(Operand a, Operand b) { return binary("stablehlo.remainder", a, b); }
inline Value operator&(Operand a, Operand b) { return binary("stablehlo.and", a, b); }
inline Value operator|(Operand a, Operand b) { return binary("stablehlo.or", a, b); }
inline Value operator^(Operand a, Operand b) { return binary("stablehlo.xor", a, b); }
inline Value operator<<(Value a, Operand b) { return binary("stablehlo.shift_left", a, b); }
Value operator>>(Value a, Operand b);
inline Value operator-(Value x) { return unary("stablehlo.negate", x); }
inline Value operator~(Value x) { return unary("stablehlo.not", x); }

inline Value equal(Operand a, Operand b) { return compare("EQ", a, b); }
inline Value not_equal(Operand a, Operand b) { return compare("NE", a, b); }
inline Value operator<(Operand a, Operand b) { return compare("LT", a, b); }
inline Value operator<=(Operand a, Operand b) { return compare("LE", a, b); }
inline Value operator>(Operand a, Operand b) { return compare("GT", a, b); }
inline Value operator>=(Operand a, Operand b) { return compare("GE", a, b); }
inline Value is_nan(Value x) { return not_equal(x, x); }

// Both return NaN if either operand is NaN.
inline Value maximum(Operand a, Operand b) { return binary("stablehlo.maximum", a, b); }
inline Value minimum(Operand a, Operand b) { return binary("stablehlo.minimum", a, b); }
inline Value clamp(Value x, Operand low, Operand high) { return minimum(maximum(x, low), high); }
inline Value power(Operand a, Operand b) { return binary("stablehlo.power", a, b); }
inline Value atan2(Operand y, Operand x) { return binary("stablehlo.atan2", y, x); }

Value abs(Value x);
inline Value sign(Value x) { return unary("stablehlo.sign", x); }
inline Value floor(Value x) { return unary("stablehlo.floor", x); }
inline Value ceil(Value x) { return unary("stablehlo.ceil", x); }
inline Value round_to_even(Value x) { return unary("stablehlo.round_nearest_even", x); }
inline Value sqrt(Value x) { return unary("stablehlo.sqrt", x); }
inline Value rsqrt(Value x) { return unary("stablehlo.rsqrt", x); }
inline Value exp(Value x) { return unary("stablehlo.exponential", x); }
inline Value expm1(Value x) { return unary("stablehlo.exponential_minus_one", x); }
inline Value log(Value x) { return unary("stablehlo.log", x); }
inline Value log1p(Value x) { return unary("stablehlo.log_plus_one", x); }
inline Value logistic(Value x) { return unary("stablehlo.logistic", x); }
inline Value tanh(Value x) { return unary("stablehlo.tanh", x); }
inline Value sin(Value x) { return unary("stablehlo.sine", x); }
inline Value cos(Value x) { return unary("stablehlo.cosine", x); }
inline Value erf(Value x) { return unary("chlo.erf", x); }

// `x` minus a scalar that holds zero, which is `x` whatever its sign. XLA would fold a sum with a
// constant zero, and give it the sign of the scalar.
Value sealed(Value x, Value zero);

}  // namespace instep::hlo
