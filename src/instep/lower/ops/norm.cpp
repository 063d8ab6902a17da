#include "instep/lower/arrays.h"
#include "instep/lower/kernel.h"

namespace instep::lower {
namespace {

// The dimensions that a layer norm works on, and those that it repeats over.
struct LayerDims {
  LayerDims(Value x, const Shape& normalized, Value weight, Value bias)
      : outer(dim_range(0, x.rank() - std::ssize(normalized))),
        inner(other_dims(x.rank(), outer)),
        width(element_count(normalized)) {
    require_float(x);
    require(!normalized.empty() && pick(x.shape(), inner) == normalized && width > 0,
            "the shape does not match");
    for (const Value parameter : {weight, bias}) {
      if (!parameter) continue;
      require(parameter.shape() == normalized, "a parameter's shape does not match");
      // 16-bit activations may have float32 parameters.
      require(parameter.dtype() == x.dtype() || parameter.dtype() == arithmetic_dtype(x.dtype()),
              "a parameter's dtype does not match");
    }
    require(!weight || !bias || weight.dtype() == bias.dtype(), "the parameters' dtypes differ");
    statistics = (weight ? weight : bias ? bias : x).dtype();
  }

  Value mean(Value x) const { return keep_dims(reduce_sum(x, inner), inner) / width; }

  Dims outer;
  Dims inner;
  int64_t width;
  DType statistics;
};

bool suits_kernel(Value x, const LayerDims& dims) {
  return dims.inner.size() == 1 && suits_widening_kernel({x});
}

Values layer_norm(Value x, const Shape& normalized, Value weight, Value bias, double epsilon) {
  const LayerDims dims(x, normalized, weight, bias);
  const Value mean = dims.mean(widened(x));
  if (suits_kernel(x, dims)) {
    const Values results =
        call_cpu_kernel("layer_norm", rule_for_rows(x, 3, 3), {x, widened(weight), widened(bias)},
                        {x.type(), mean.type(), mean.type()}, {{"epsilon", epsilon}});
    return {results[0], convert(results[1], dims.statistics), convert(results[2], dims.statistics)};
  }
  const Value centered = widened(x) - mean;
  const Value scale = rsqrt(dims.mean(centered * centered) + epsilon);
  Value y = centered * scale;
  if (weight) y = y * widened(weight);
  if (bias) y = y + widened(bias);
  return {convert(context().seal(y), x.dtype()), convert(mean, dims.statistics),
          convert(scale, dims.statistics)};
}

Values layer_norm_backward(Value grad, Value x, const Shape& normalized, Value mean, Value scale,
                           Value weight, Value bias, const std::vector<bool>& wanted) {
  const LayerDims dims(x, normalized, weight, bias);
  require(grad.type() == x.type(), "the gradient does not match");
  Values grads;
  if (suits_kernel(x, dims)) {
    const Type parameter{DType::kF32, normalized};
    grads = call_cpu_kernel("layer_norm_backward", rule_for_rows(x, 5, 3),
                            {grad, x, widened(mean), widened(scale), widened(weight)},
                            {x.type(), parameter, parameter});
  } else {
    grad = widened(grad);
    const Value unit = (widened(x) - widened(mean)) * widened(scale);
    const Value unit_grad = weight ? grad * widened(weight) : grad;
    const Value x_grad =
        (unit_grad - dims.mean(unit_grad) - unit * dims.mean(unit_grad * unit)) * widened(scale);
    grads = {convert(context().seal(x_grad), x.dtype()), reduce_sum(grad * unit, dims.outer),
             reduce_sum(grad, dims.outer)};
  }
  for (const int i : {1, 2}) grads[i] = convert(grads[i], dims.statistics);
  return only_wanted(grads, wanted);
}

INSTEP_LOWER("native_layer_norm", layer_norm);
INSTEP_LOWER("native_layer_norm_backward", layer_norm_backward);

}  // namespace
}  // namespace instep::lower
