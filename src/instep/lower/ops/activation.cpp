#include <algorithm>
#include <numbers>

#include "instep/lower/arrays.h"
#include "instep/lower/kernel.h"
#include "instep/lower/ops/exponential.h"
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

// Null if the kernel cannot take these.
Value try_gelu_kernel(const std::string& name, const Values& operands,
                      const std::string& approximate) {
  const auto is_plain = [&](Value x) {
    return x.type() == operands[0].type() &&
           std::ranges::is_sorted(context().strided(x).strides, std::greater());
  };
  if (uses_tanh(approximate) || !suits_tuned_kernel(operands) ||
      !std::ranges::all_of(operands, is_plain)) {
    return {};
  }
  const std::string word = letters_for(operands[0].rank());
  return call_cpu_kernel(name, join(std::vector(operands.size(), word), ",") + "->" + word,
                         operands, {operands[0].type()})[0];
}

Value gelu_by_kernel(Value x, const std::string& approximate) {
  return try_gelu_kernel("gelu", {x}, approximate);
}

Value gelu_backward_by_kernel(Value grad, Value x, const std::string& approximate) {
  return try_gelu_kernel("gelu_backward", {grad, x}, approximate);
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

Value elu(Value x, Value alpha, Value scale, Value input_scale) {
  return scale * select(x <= 0, alpha * expm1(x * input_scale), x);
}

// A result does not tell the sign of its input if the slope is negative.
Value slope_for(Value x, const Number& slope, bool is_result) {
  return slope.to(x.dtype(), is_result ? Range{.low = 0} : range_of(x.dtype()));
}

Value elu_backward(Value grad, const Number& slope, Value scale, Value input_scale, bool is_result,
                   Value x) {
  const Value alpha = slope_for(x, slope, is_result);
  const Value height = is_result ? x + alpha * scale : alpha * scale * exp(x * input_scale);
  return grad * select(x <= 0, input_scale * height, scale);
}

Value leaky_relu_backward(Value grad, Value x, const Number& slope, bool is_result) {
  return select(x > 0, grad, grad * slope_for(x, slope, is_result));
}

Value softplus(Value x, Value beta, Value threshold) {
  return select(x * beta > threshold, x, log1p(exp(x * beta)) / beta);
}

Value mish_backward(Value grad, Value x) {
  const Value t = tanh(log1p(exp(x)));
  return grad * (t + x * logistic(x) * (1 - t * t));
}

Value hard_sigmoid(Value x) { return divide(clamp(x + 3, 0, 6), scalar_like(x, 6)); }

Value hardtanh(Value x, Value low, Value high) {
  require(is_float(x.dtype()) || is_signed(x.dtype()), "expected signed numbers");
  return clamp(x, low, high);
}

Value softshrink(Value x, const Number& threshold) {
  const Value limit = threshold.to(x.dtype(), Range{.low = 0, .high = range_of(x.dtype()).high});
  return x - clamp(x, -limit, limit);
}

Value outside(Value kept, Value x, Value limit) { return select(abs(x) <= limit, 0, kept); }

Values log_sigmoid_forward(Value x) {
  require_float(x);
  const Value y = convert(context().seal(log_sigmoid(widened(x))), x.dtype());
  // The second is for a backward pass that has no use for it here.
  return {y, zeros(x.dtype(), {0})};
}

Value log_sigmoid_backward(Value grad, Value x) {
  require_same_dtype({grad, x});
  return convert(context().seal(widened(grad) * logistic(-widened(x))), x.dtype());
}

Values prelu_backward(Value grad, Value x, Value weight) {
  require_same_dtype({grad, x, weight});
  return {select(x > 0, grad, weight * grad), select(x > 0, 0, x * grad)};
}

Values halves(Value x, int64_t dim) {
  require_float(x);
  const int64_t size = x.size(dim);
  require(size % 2 == 0, "an odd size");
  return {widened(slice_dim(x, dim, 0, size / 2)), widened(slice_dim(x, dim, size / 2, size))};
}

Value glu(Value x, int64_t dim) {
  const Values parts = halves(x, wrap_dim(dim, x.rank()));
  return convert(context().seal(parts[0] * logistic(parts[1])), x.dtype());
}

Value glu_backward(Value grad, Value x, int64_t dim) {
  dim = wrap_dim(dim, x.rank());
  const Values parts = halves(x, dim);
  const Value gate = logistic(parts[1]);
  const Value through = widened(grad) * gate;
  return convert(context().seal(concatenate({through, through * parts[0] * (1 - gate)}, dim)),
                 x.dtype());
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
INSTEP_DECLARE_LOWERING("gelu", prefer(lowering_of(gelu_by_kernel),
                                       pointwise_of(Promotion::kFloatOnly, gelu)));
INSTEP_DECLARE_LOWERING("gelu_backward",
                        prefer(lowering_of(gelu_backward_by_kernel),
                               pointwise_of(Promotion::kFloatOnly, gelu_backward)));
INSTEP_POINTWISE("silu", kFloatOnly, [](Value x) { return x * logistic(x); });
INSTEP_POINTWISE("silu_backward", kFloatOnly, silu_backward);
INSTEP_POINTWISE("threshold", kArithmetic, [](Value x, Value threshold, Value value) {
  require(x.dtype() != DType::kBool, "a threshold of bools");
  return select(x <= threshold, value, x);
});
INSTEP_POINTWISE("elu", kFloatOnly, elu);
INSTEP_POINTWISE("elu_backward", kFloatOnly, elu_backward);
INSTEP_POINTWISE("leaky_relu", kFloatOnly,
                 [](Value x, Value slope) { return select(x > 0, x, x * slope); });
INSTEP_POINTWISE("leaky_relu_backward", kFloatOnly, leaky_relu_backward);
INSTEP_POINTWISE("_prelu_kernel", kFloatOnly, [](Value x, Value slope) {
  require_same_dtype({context().tensor(0), context().tensor(1)});
  return select(x > 0, x, x * slope);
});
INSTEP_LOWER("_prelu_kernel_backward", prelu_backward);
INSTEP_POINTWISE("softplus", kFloatOnly, softplus);
INSTEP_POINTWISE("softplus_backward", kFloatOnly,
                 [](Value grad, Value x, Value beta, Value threshold) {
                   return select(x * beta > threshold, grad, grad * logistic(x * beta));
                 });
INSTEP_POINTWISE("mish", kFloatOnly, [](Value x) { return x * tanh(log1p(exp(x))); });
INSTEP_POINTWISE("mish_backward", kFloatOnly, mish_backward);
INSTEP_POINTWISE("hardtanh", kExact, hardtanh);
INSTEP_POINTWISE("hardtanh_backward", kExact, [](Value grad, Value x, Value low, Value high) {
  return select((x <= low) | (x >= high), 0, grad);
});
INSTEP_POINTWISE("hardsigmoid", kFloatOnly, hard_sigmoid);
INSTEP_POINTWISE("hardsigmoid_backward", kFloatOnly,
                 [](Value grad, Value x) { return select(abs(x) < 3, grad / 6, 0); });
INSTEP_POINTWISE("hardswish", kFloatOnly, [](Value x) { return x * hard_sigmoid(x); });
INSTEP_POINTWISE("hardswish_backward", kFloatOnly, [](Value grad, Value x) {
  return select(x <= -3, 0, select(x < 3, grad * (x / 3 + 0.5), grad));
});
INSTEP_POINTWISE("hardshrink", kFloatOnly,
                 [](Value x, Value limit) { return outside(x, x, limit); });
INSTEP_POINTWISE("hardshrink_backward", kFloatOnly, outside);
INSTEP_POINTWISE("softshrink", kFloatOnly, softshrink);
INSTEP_POINTWISE("softshrink_backward", kFloatOnly, outside);
INSTEP_LOWER("log_sigmoid_forward", log_sigmoid_forward);
INSTEP_LOWER("log_sigmoid_backward", log_sigmoid_backward);
INSTEP_LOWER("glu", glu);
INSTEP_LOWER("glu_backward", glu_backward);

}  // namespace
}  // namespace instep::lower
