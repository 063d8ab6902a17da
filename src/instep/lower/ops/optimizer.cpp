// The fused optimizers. The device calls an op that writes to lists once
// for each position, so each list here has one tensor, or none if the op has no use for it.

#include "instep/lower/kernel.h"

namespace instep::lower {
namespace {

Value only(const Values& list) { return list.empty() ? Value() : list.at(0); }

// A learning rate is a number in one overload, and a tensor in the other.
struct Rate : Value {};

}  // namespace

template <>
struct Parameter<Rate> {
  static constexpr Role kRole = Role::kInput;
  static Rate get(Context& context, size_t i) {
    if (context.is_number(i)) return {context.number(i).to(DType::kF64)};
    return {convert(reshape(context.tensor(i), {}), DType::kF64)};
  }
};

namespace {

// What the three optimizers share: the gradient's scale and sign, and a step that may be skipped.
class Update {
 public:
  Update(const Values& weights, const Values& grads, bool maximize, Value grad_scale,
         Value found_inf)
      : weight(widened(only(weights))),
        grad(widened(only(grads))),
        type_(only(weights).type()),
        is_skipped_(found_inf ? equal(reshape(found_inf, {}), 1) : Value()) {
    require_float(weight);
    require(only(grads).type() == type_, "the gradient does not match");
    if (grad_scale) {
      grad = grad / narrowed(reshape(grad_scale, {}));
      store(grads, grad);
    }
    if (maximize) grad = -grad;
  }

  // Coefficients are worked out in float64, as Python does for the plain optimizers.
  Value narrowed(Value coefficient) const { return convert(coefficient, weight.dtype()); }
  Value operator[](const Number& number) const { return number.to(weight.dtype()); }

  // No decay must leave an infinite weight out.
  Value decayed(const Number& decay) const {
    return select(equal((*this)[decay], 0), grad, grad + (*this)[decay] * weight);
  }

  void store(const Values& list, Value value) const {
    const Value old = only(list);
    require(old.type() == type_, "the state does not match");
    value = convert(context().seal(value), old.dtype());
    context().update(old, is_skipped_ ? select(is_skipped_, old, value) : value);
  }

  Value weight;
  Value grad;

 private:
  Type type_;
  Value is_skipped_;
};

template <bool kDecoupled>
Values adam(const Values& weights, const Values& grads, const Values& means, const Values& squares,
            const Values& peaks, const Values& steps, Rate rate, const Number& beta1,
            const Number& beta2, const Number& decay, const Number& epsilon, bool amsgrad,
            bool maximize, Value grad_scale, Value found_inf) {
  const Values state{only(weights), only(means), only(squares)};
  if (!amsgrad && !grad_scale && !found_inf &&
      suits_float32_kernel({state[0], state[1], state[2], only(grads)})) {
    Values settings{rate};
    for (const Number& each : {beta1, beta2, decay, epsilon})
      settings.push_back(each.to(DType::kF64));
    settings.push_back(convert(only(steps), DType::kF64));
    for (Value& each : settings) each = reshape(each, {1});
    update_in_cpu_kernel("adam", state, grads, concatenate(settings, 0),
                         {{"is_decoupled", int64_t{kDecoupled}}, {"maximize", int64_t{maximize}}});
    return {};
  }
  Update x(weights, grads, maximize, grad_scale, found_inf);
  if (kDecoupled) {
    x.weight = x.weight * x.narrowed(1 - rate * decay.to(DType::kF64));
  } else {
    x.grad = x.decayed(decay);
  }
  const Value share1 = x.narrowed(1 - beta1.to(DType::kF64));
  const Value share2 = x.narrowed(1 - beta2.to(DType::kF64));
  const Value step = x.narrowed(reshape(only(steps), {}));
  // 1 - beta^step, without the cancellation.
  const auto correction = [&](Value share) { return -expm1(step * log1p(-share)); };

  const Value mean = widened(only(means)) + share1 * (x.grad - widened(only(means)));
  Value square = x[beta2] * widened(only(squares)) + share2 * x.grad * x.grad;
  x.store(means, mean);
  x.store(squares, square);
  if (amsgrad) x.store(peaks, square = maximum(square, widened(only(peaks))));
  const Value spread = sqrt(square) * rsqrt(correction(share2)) + x[epsilon];
  x.store(weights, x.weight - x.narrowed(rate) / correction(share1) * mean / spread);
  return {};
}

Values sgd(const Values& weights, const Values& grads, const Values& velocities,
           const Number& decay, const Number& momentum, Rate rate, const Number& dampening,
           bool nesterov, bool maximize, bool is_first_step, Value grad_scale, Value found_inf) {
  const Update x(weights, grads, maximize, grad_scale, found_inf);
  Value direction = x.decayed(decay);
  if (!velocities.empty()) {
    const Value velocity =
        is_first_step ? direction
                      : x[momentum] * widened(only(velocities)) + (1 - x[dampening]) * direction;
    x.store(velocities, velocity);
    direction = nesterov ? direction + x[momentum] * velocity : velocity;
  }
  x.store(weights, x.weight - x.narrowed(rate) * direction);
  return {};
}

Values adagrad(const Values& weights, const Values& grads, const Values& sums, const Values& steps,
               Rate rate, const Number& rate_decay, const Number& decay, const Number& epsilon,
               bool maximize, Value grad_scale, Value found_inf) {
  const Update x(weights, grads, maximize, grad_scale, found_inf);
  const Value grad = x.decayed(decay);
  const Value sum = widened(only(sums)) + grad * grad;
  const Value step = x.narrowed(reshape(only(steps), {}));
  const Value size = x.narrowed(rate) / (1 + (step - 1) * x[rate_decay]);
  x.store(sums, sum);
  x.store(weights, x.weight - size * grad / (sqrt(sum) + x[epsilon]));
  return {};
}

INSTEP_LOWER("_fused_adam_", adam<false>);
INSTEP_LOWER("_fused_adam_.tensor_lr", adam<false>);
INSTEP_LOWER("_fused_adamw_", adam<true>);
INSTEP_LOWER("_fused_adamw_.tensor_lr", adam<true>);
INSTEP_LOWER("_fused_sgd_", sgd);
INSTEP_LOWER("_fused_sgd_.tensor_lr", sgd);
INSTEP_LOWER("_fused_adagrad_", adagrad);
INSTEP_LOWER("_fused_adagrad_.tensor_lr", adagrad);

}  // namespace
}  // namespace instep::lower
