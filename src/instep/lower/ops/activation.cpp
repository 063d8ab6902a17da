#include <numbers>

#include "instep/lower/pointwise.h"

namespace instep::lower {
namespace {

constexpr double kSqrtHalf = std::numbers::sqrt2 / 2;
constexpr double kSqrtTwoOverPi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCubic = 0.044715;

bool uses_tanh(const std::string& approximate) {
  require(approximate == "none" || approximate == "tanh", "an unknown approximation");
  return approximate == "tanh";
}

Value gelu_tanh(Value x) { return tanh(kSqrtTwoOverPi * (x + kGeluCubic * x * x * x)); }

Value gelu(Value x, const std::string& approximate) {
  return 0.5 * x * (1 + (uses_tanh(approximate) ? gelu_tanh(x) : erf(x * kSqrtHalf)));
}

Value gelu_backward(Value grad, Value x, const std::string& approximate) {
  if (!uses_tanh(approximate)) {
    const Value density = exp(-0.5 * x * x) * (kSqrtTwoOverPi / 2);
    return grad * (0.5 * (1 + erf(x * kSqrtHalf)) + x * density);
  }
  const Value t = gelu_tanh(x);
  const Value inner_slope = kSqrtTwoOverPi * (1 + 3 * kGeluCubic * x * x);
  return grad * (0.5 * (1 + t) + 0.5 * x * (1 - t * t) * inner_slope);
}

Value silu_backward(Value grad, Value x) {
  const Value s = logistic(x);
  return grad * s * (1 + x * (1 - s));
}

INSTEP_POINTWISE("relu", kExact, [](Value x) {
  require(x.dtype() != DType::kBool, "relu of bools");
  return maximum(x, 0);
});
INSTEP_POINTWISE("threshold_backward", kExact, [](Value grad, Value x, Value threshold) {
  return select(x <= threshold, 0, grad);
});
INSTEP_POINTWISE("tanh", kToFloat, [](Value x) { return tanh(x); });
INSTEP_POINTWISE("tanh_backward", kFloatOnly,
                 [](Value grad, Value y) { return grad * (1 - y * y); });
INSTEP_POINTWISE("sigmoid", kToFloat, logistic);
INSTEP_POINTWISE("sigmoid_backward", kFloatOnly,
                 [](Value grad, Value y) { return grad * (1 - y) * y; });
INSTEP_POINTWISE("gelu", kFloatOnly, gelu);
INSTEP_POINTWISE("gelu_backward", kFloatOnly, gelu_backward);
INSTEP_POINTWISE("silu", kFloatOnly, [](Value x) { return x * logistic(x); });
INSTEP_POINTWISE("silu_backward", kFloatOnly, silu_backward);

}  // namespace
}  // namespace instep::lower
