#pragma once

// A pointwise op is its formula. Broadcasting, type promotion, rounding and the result's strides
// are done here, for all of them.
//
//   INSTEP_POINTWISE("lerp.Scalar", kArithmetic, [](Value a, Value b, Value t) { ... });
//
// Each Value parameter gets a tensor or a number, in the dtype that the op computes in.

#include "instep/lower/lowering.h"

namespace instep::lower {

enum class Promotion : uint8_t {
  // The operands' common dtype, with 16-bit floats computed in float32.
  kArithmetic,
  // Likewise, but integers become the default float.
  kToFloat,
  // Likewise, but only floats are admitted.
  kFloatOnly,
  // The common dtype itself, for ops that never round. A formula may return bools.
  kExact,
  // Operands become bools.
  kLogical,
};

// A tensor that takes no part in promotion.
struct Condition : Value {};

// The operands of one pointwise call.
class Pointwise {
 public:
  Pointwise(Context& context, Promotion promotion);

  template <class T>
  T get(size_t argument) const {
    if constexpr (std::is_same_v<T, Value>) {
      return operand(argument);
    } else if constexpr (std::is_same_v<T, Condition>) {
      const Value condition = context_.tensor(argument);
      require(condition.dtype() == DType::kBool, "a condition of ", condition.type());
      return {condition};
    } else {
      return Parameter<T>::get(context_, argument);
    }
  }

  Value finish(Value result) const;

 private:
  Value operand(size_t argument) const;

  Context& context_;
  Promotion promotion_;
  DType common_;
  DType computed_;
};

// Lays `result` out as eager PyTorch would for a pointwise op on this call's tensors.
Value stored_like_inputs(Value result);

// With one rounding. XLA would turn a division by a scalar into a product with its reciprocal.
Value divide(Value a, Value b);

template <class... Parameters>
Lowering pointwise_of(Promotion promotion, Value (*formula)(Parameters...)) {
  const auto build = [=]<size_t... kIndex>(Context& context,
                                           std::index_sequence<kIndex...> /*indices*/) {
    const Pointwise call(context, promotion);
    return Values{call.finish(std::apply(
        formula,
        std::tuple<std::decay_t<Parameters>...>{call.get<std::decay_t<Parameters>>(kIndex)...}))};
  };
  return {.build =
              [build](Context& context) {
                return build(context, std::index_sequence_for<Parameters...>());
              },
          .roles = {(std::is_same_v<Parameters, Value>
                         ? Role::kInput
                         : Parameter<std::decay_t<Parameters>>::kRole)...}};
}

#define INSTEP_POINTWISE(name, promotion, ...) \
  INSTEP_DECLARE_LOWERING(name, pointwise_of(Promotion::promotion, +(__VA_ARGS__)))

// An op whose last operand is a tensor in one overload and a number in the other.
#define INSTEP_POINTWISE_BINARY(name, promotion, ...)       \
  INSTEP_POINTWISE(name ".Tensor", promotion, __VA_ARGS__); \
  INSTEP_POINTWISE(name ".Scalar", promotion, __VA_ARGS__)

}  // namespace instep::lower
