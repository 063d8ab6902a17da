#include "instep/lower/pointwise.h"

namespace instep::lower {
namespace {

Value masked_fill(Value x, Value mask, Value value) {
  require(mask.dtype() == DType::kBool && value.rank() == 0, "expected a mask and one value");
  return select(mask, convert(value, x.dtype()), x);
}

Values assert_true(Value x, const std::string& message) {
  require(x.count() == 1, "expected one value");
  context().check_values(not_equal(x, 0), message);
  return {};
}

Value shift_left(Value a, Value b) { return a << b; }
Value shift_right(Value a, Value b) { return a >> b; }

INSTEP_POINTWISE_BINARY("eq", kExact, [](Value a, Value b) { return equal(a, b); });
INSTEP_POINTWISE_BINARY("ne", kExact, [](Value a, Value b) { return not_equal(a, b); });
INSTEP_POINTWISE_BINARY("lt", kExact, [](Value a, Value b) { return a < b; });
INSTEP_POINTWISE_BINARY("le", kExact, [](Value a, Value b) { return a <= b; });
INSTEP_POINTWISE_BINARY("gt", kExact, [](Value a, Value b) { return a > b; });
INSTEP_POINTWISE_BINARY("ge", kExact, [](Value a, Value b) { return a >= b; });
INSTEP_POINTWISE("isnan", kExact, is_nan);
INSTEP_POINTWISE("isinf", kExact, [](Value x) {
  return is_float(x.dtype()) ? equal(abs(x), highest(context(), x.dtype())) : not_equal(x, x);
});
INSTEP_POINTWISE("isneginf", kExact, [](Value x) {
  return is_float(x.dtype()) ? equal(x, lowest(context(), x.dtype())) : not_equal(x, x);
});
INSTEP_POINTWISE("isposinf", kExact, [](Value x) {
  return is_float(x.dtype()) ? equal(x, highest(context(), x.dtype())) : not_equal(x, x);
});

INSTEP_POINTWISE("bitwise_left_shift.Tensor", kExact, shift_left);
INSTEP_POINTWISE("bitwise_right_shift.Tensor", kExact, shift_right);
INSTEP_POINTWISE_BINARY("__lshift__", kExact, shift_left);
INSTEP_POINTWISE_BINARY("__rshift__", kExact, shift_right);
INSTEP_POINTWISE_BINARY("__ilshift__", kExact, shift_left);
INSTEP_POINTWISE_BINARY("__irshift__", kExact, shift_right);
INSTEP_POINTWISE_BINARY("bitwise_and", kExact, [](Value a, Value b) { return a & b; });
INSTEP_POINTWISE_BINARY("bitwise_or", kExact, [](Value a, Value b) { return a | b; });
INSTEP_POINTWISE_BINARY("bitwise_xor", kExact, [](Value a, Value b) { return a ^ b; });
INSTEP_POINTWISE("bitwise_not", kExact, [](Value x) { return ~x; });
INSTEP_POINTWISE("logical_and", kLogical, [](Value a, Value b) { return a & b; });
INSTEP_POINTWISE("logical_or", kLogical, [](Value a, Value b) { return a | b; });
INSTEP_POINTWISE("logical_xor", kLogical, [](Value a, Value b) { return a ^ b; });
INSTEP_POINTWISE("logical_not", kLogical, [](Value x) { return ~x; });

INSTEP_POINTWISE("where.self", kExact,
                 [](Condition condition, Value a, Value b) { return select(condition, a, b); });
INSTEP_LOWER("_assert_async.msg", assert_true);
INSTEP_LOWER("_assert_async", [](Value x) { return assert_true(x, "the value is zero."); });
INSTEP_LOWER("masked_fill.Tensor", masked_fill);
INSTEP_LOWER("masked_fill.Scalar", [](Value x, Value mask, const Number& value) {
  return masked_fill(x, mask, value.to(x.dtype()));
});

}  // namespace
}  // namespace instep::lower
