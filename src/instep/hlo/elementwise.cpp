#include "instep/hlo/elementwise.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "instep/hlo/movement.h"

namespace instep::hlo {
namespace {

// An integer's bits are extended by its sign, if it has one.
Value literal(Builder& builder, DType dtype, int64_t bits) {
  return builder.emit("stablehlo.constant", {}, {{.dtype = dtype}}, {{"bits", bits}})[0];
}

Values agree(std::string_view name, Operand a, Operand b) {
  const Value left = a.beside(b);
  const Value right = b.beside(a);
  require(left.dtype() == right.dtype(), name, " of ", left.type(), " and ", right.type());
  const Shape shape = broadcast_shapes(left.shape(), right.shape());
  return {broadcast_to(left, shape), broadcast_to(right, shape)};
}

// StableHLO's verifier would find these too, but only when the whole step compiles.
void require_domain(std::string_view name, DType dtype) {
  const auto among = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::count(names, name.substr(name.find('.') + 1)) > 0;
  };
  bool admitted = is_float(dtype);
  if (among({"add", "multiply", "maximum", "minimum"})) {
    admitted = true;
  } else if (among({"and", "or", "xor", "not"})) {
    admitted = is_integer(dtype) || dtype == DType::kBool;
  } else if (among({"shift_left", "shift_right_arithmetic", "shift_right_logical", "popcnt"})) {
    admitted = is_integer(dtype);
  } else if (among({"subtract", "divide", "remainder", "power", "negate"})) {
    admitted = is_float(dtype) || is_integer(dtype);
  } else if (among({"abs", "sign"})) {
    admitted = is_float(dtype) || is_signed(dtype);
  }
  require(admitted, name, " is not defined for ", dtype);
}

}  // namespace

Value constant(Builder& builder, DType dtype, double value) {
  if (dtype >= DType::kComplex64) {
    const DType part = dtype == DType::kComplex64 ? DType::kF32 : DType::kF64;
    return builder.emit("stablehlo.complex",
                        {constant(builder, part, value), constant(builder, part, 0)},
                        {{.dtype = dtype}})[0];
  }
  if (!is_float(dtype)) return integer_constant(builder, dtype, static_cast<int64_t>(value));
  const Value x =
      dtype == DType::kF64
          ? literal(builder, dtype, std::bit_cast<int64_t>(value))
          : literal(builder, DType::kF32, std::bit_cast<uint32_t>(static_cast<float>(value)));
  return convert(std::isfinite(value) ? builder.pin(x) : x, dtype);
}

Value integer_constant(Builder& builder, DType dtype, int64_t value) {
  if (is_float(dtype)) return constant(builder, dtype, static_cast<double>(value));
  if (dtype == DType::kBool) return literal(builder, dtype, value != 0 ? 1 : 0);
  require(is_integer(dtype), "no constants of ", dtype);
  // Wraps, as a cast does in C.
  const int64_t spare_bits = 64 - 8 * byte_size(dtype);
  const uint64_t shifted = static_cast<uint64_t>(value) << spare_bits;
  return literal(builder, dtype,
                 is_signed(dtype) ? static_cast<int64_t>(shifted) >> spare_bits
                                  : static_cast<int64_t>(shifted >> spare_bits));
}

Value lowest(Builder& builder, DType dtype) {
  if (is_float(dtype)) return constant(builder, dtype, -std::numeric_limits<double>::infinity());
  const int64_t most_negative = std::numeric_limits<int64_t>::min() >> (64 - 8 * byte_size(dtype));
  return integer_constant(builder, dtype, is_signed(dtype) ? most_negative : 0);
}

Value highest(Builder& builder, DType dtype) {
  return is_float(dtype) ? -lowest(builder, dtype) : ~lowest(builder, dtype);
}

Value scalar_like(Value x, double value) { return constant(x.builder(), x.dtype(), value); }

Value full_like(Value x, double value) { return broadcast_to(scalar_like(x, value), x.shape()); }

Value convert(Value x, DType dtype) {
  if (x.dtype() == dtype) return x;
  if (dtype == DType::kBool) return not_equal(x, 0);
  const Value result = x.builder().emit("stablehlo.convert", {x}, {{dtype, x.shape()}})[0];
  // It may be a constant. And XLA turns a product with a bool into a choice, which loses NaN.
  // It also drops a widening that is undone, which would have flushed a denormal.
  return is_float(x.dtype()) && dtype != DType::kF64 ? result : x.builder().pin(result);
}

Value bitcast(Value x, DType dtype) {
  if (x.dtype() == dtype) return x;
  if (x.dtype() == DType::kBool) return bitcast(convert(x, DType::kU8), dtype);
  if (dtype == DType::kBool) return convert(bitcast(x, DType::kU8), dtype);
  Shape shape = x.shape();
  const int64_t from = byte_size(x.dtype());
  const int64_t to = byte_size(dtype);
  if (from > to) shape.push_back(from / to);
  if (from < to) {
    require(x.size(-1) == to / from, "cannot bitcast ", x.type(), " to ", dtype);
    shape.pop_back();
  }
  return x.builder().emit("stablehlo.bitcast_convert", {x}, {{dtype, shape}})[0];
}

Value unary(std::string_view name, Value x) {
  require_domain(name, x.dtype());
  return x.builder().emit(name, {x}, {x.type()})[0];
}

Value binary(std::string_view name, Operand a, Operand b) {
  Values operands = agree(name, a, b);
  require_domain(name, operands[0].dtype());
  Builder& builder = operands[0].builder();
  // XLA multiplies by the reciprocal of a divisor that repeats, and fuses a product with a sum.
  const bool divides = name == "stablehlo.divide";
  if (divides) operands[1] = builder.pin(operands[1]);
  const Value result = builder.emit(name, operands, {operands[0].type()})[0];
  // Its maximum may flush a denormal or not.
  const bool chooses = name == "stablehlo.maximum" || name == "stablehlo.minimum";
  return divides || chooses || name == "stablehlo.multiply" ? builder.pin(result) : result;
}

Value compare(std::string_view direction, Operand a, Operand b) {
  const Values operands = agree(direction, a, b);
  return operands[0].builder().emit("stablehlo.compare", operands,
                                    {{DType::kBool, operands[0].shape()}},
                                    {{"direction", std::string(direction)}})[0];
}

Value select(Value condition, Operand if_true, Operand if_false) {
  require(condition.dtype() == DType::kBool, "select on ", condition.type());
  const Values choices = agree("select", if_true, if_false);
  const Shape shape = broadcast_shapes(condition.shape(), choices[0].shape());
  return condition.builder().emit("stablehlo.select",
                                  {broadcast_to(condition, shape), broadcast_to(choices[0], shape),
                                   broadcast_to(choices[1], shape)},
                                  {{choices[0].dtype(), shape}})[0];
}

Value operator>>(Value a, Operand b) {
  return binary(
      is_signed(a.dtype()) ? "stablehlo.shift_right_arithmetic" : "stablehlo.shift_right_logical",
      a, b);
}

Value abs(Value x) { return is_unsigned(x.dtype()) ? x : unary("stablehlo.abs", x); }

Value sealed(Value x, Value zero) {
  return x.builder().emit("instep.seal", {x, zero}, {x.type()})[0];
}

}  // namespace instep::hlo
