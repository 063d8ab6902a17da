// Batch and group norm, whose weights belong to the channels, which are dimension 1.

#include "instep/lower/arrays.h"
#include "instep/lower/kernel.h"

namespace instep::lower {
namespace {

// The dtype of the parameters and statistics. 16-bit activations may have float32 ones.
DType parameter_dtype(Value x, const Values& parameters) {
  require_float(x);
  require(x.rank() >= 2, "expected a batch of channels");
  std::optional<DType> dtype;
  for (const Value parameter : parameters) {
    if (!parameter) continue;
    require(parameter.shape() == Shape{x.size(1)} &&
                parameter.dtype() == dtype.value_or(parameter.dtype()),
            "the parameters do not match");
    dtype = parameter.dtype();
  }
  require(!dtype || dtype == x.dtype() || dtype == arithmetic_dtype(x.dtype()), "a wrong dtype");
  return dtype.value_or(x.dtype());
}

Value by_channel(Value vector, Value x) { return along_dim(widened(vector), 1, x.rank()); }

Value sum_by_channel(Value x) { return reduce_sum(x, other_dims(x.rank(), {1})); }

Value mean_along(Value x, const Dims& dims) {
  return keep_dims(reduce_sum(x, dims), dims) / element_count(pick(x.shape(), dims));
}

Value with_parameters(Value unit, Value weight, Value bias, DType dtype) {
  if (weight) unit = unit * by_channel(weight, unit);
  if (bias) unit = unit + by_channel(bias, unit);
  return in_format_of_inputs(convert(context().seal(unit), dtype));
}

// A kernel's results, of which all but the first are float32, in the dtypes that an op returns.
Values with_statistics_as(DType dtype, Values results) {
  for (Value& each : std::span(results).subspan(1)) each = convert(each, dtype);
  return results;
}

void move_towards(Value average, Value sample, const Number& momentum) {
  if (!average) return;
  const Value share = momentum.to(sample.dtype());
  const Value moved = share * flatten(sample) + (1 - share) * widened(average);
  context().update(average, context().seal(moved));
}

// Its statistics could not span several devices.
bool suits_batch_kernel(Value x) {
  return suits_widening_kernel({x}) && !context().target().is_partitioned();
}

Values batch_norm(Value x, Value weight, Value bias, Value running_mean, Value running_variance,
                  bool is_training, const Number& momentum, double epsilon) {
  const DType statistics = parameter_dtype(x, {weight, bias, running_mean, running_variance});
  if (!is_training) {
    const Value unit = (widened(x) - by_channel(running_mean, x)) *
                       rsqrt(by_channel(running_variance, x) + epsilon);
    return {with_parameters(unit, weight, bias, x.dtype()), zeros(statistics, {0}),
            zeros(statistics, {0})};
  }
  require(x.count() > 0 && !running_mean == !running_variance, "no statistics");
  const Dims dims = other_dims(x.rank(), {1});
  const auto count = static_cast<double>(element_count(pick(x.shape(), dims)));
  const auto track = [&](Value mean, Value variance) {
    move_towards(running_mean, mean, momentum);
    move_towards(running_variance, variance * (count / (count - 1)), momentum);
  };
  if (suits_batch_kernel(x)) {
    const Type each{DType::kF32, {x.size(1)}};
    const Values results =
        call_cpu_kernel("batch_norm", "", {x, widened(weight), widened(bias)},
                        {x.type(), each, each, each}, {{"epsilon", epsilon}}, format_of({x}));
    track(results[1], results[2]);
    return with_statistics_as(statistics, {results[0], results[1], results[3]});
  }
  const Value mean = mean_along(widened(x), dims);
  const Value centered = widened(x) - mean;
  const Value variance = mean_along(centered * centered, dims);
  const Value scale = rsqrt(variance + epsilon);
  track(mean, variance);
  return {with_parameters(centered * scale, weight, bias, x.dtype()),
          convert(flatten(mean), statistics), convert(flatten(scale), statistics)};
}

Values batch_norm_backward(Value grad, Value x, Value weight, Value running_mean,
                           Value running_variance, Value mean, Value scale, bool is_training,
                           double epsilon, const std::vector<bool>& wanted) {
  const DType statistics = parameter_dtype(x, {weight, running_mean, running_variance});
  require(grad.type() == x.type(), "the gradient does not match");
  if (is_training && suits_batch_kernel(x)) {
    const Type each{DType::kF32, {x.size(1)}};
    mean = widened(mean);
    scale = widened(scale);
    require(mean && scale && mean.type() == each && scale.type() == each, "no statistics");
    const Values grads =
        call_cpu_kernel("batch_norm_backward", "", {grad, x, widened(weight), mean, scale},
                        {x.type(), each, each}, {}, format_of({x}));
    return only_wanted(with_statistics_as(statistics, grads), wanted);
  }
  scale = is_training ? by_channel(scale, x) : rsqrt(by_channel(running_variance, x) + epsilon);
  const Value unit = (widened(x) - by_channel(is_training ? mean : running_mean, x)) * scale;
  Value x_grad = widened(grad);
  const Value weight_grad = sum_by_channel(x_grad * unit);
  const Value bias_grad = sum_by_channel(x_grad);
  if (is_training) {
    const int64_t count = element_count(pick(x.shape(), other_dims(x.rank(), {1})));
    x_grad = x_grad - (by_channel(bias_grad, x) + unit * by_channel(weight_grad, x)) / count;
  }
  return only_wanted({with_parameters(x_grad * scale, weight, {}, x.dtype()),
                      convert(weight_grad, statistics), convert(bias_grad, statistics)},
                     wanted);
}

// As [samples, groups, the rest].
Value grouped(Value x, int64_t groups) {
  require(groups > 0 && x.size(1) % groups == 0, "the groups do not divide the channels");
  const int64_t pixels = element_count(std::span(x.shape()).subspan(2));
  return reshape(widened(x), {x.size(0), groups, x.size(1) / groups * pixels});
}

// The kernel takes each channel's pixels as one run.
bool suits_group_kernel(Value x) {
  return suits_widening_kernel({x}) && x.count() > x.size(0) * x.size(1) &&
         format_of({x}) == dim_range(0, x.rank());
}

Values group_norm(Value x, Value weight, Value bias, int64_t /*samples*/, int64_t /*channels*/,
                  int64_t /*pixels*/, int64_t groups, double epsilon) {
  const DType statistics = parameter_dtype(x, {weight, bias});
  const Value mean = mean_along(grouped(x, groups), {2});
  if (suits_group_kernel(x)) {
    const Type each{DType::kF32, {x.size(0), groups}};
    return with_statistics_as(
        statistics,
        call_cpu_kernel("group_norm", "n*,,->n*,n*,n*", {x, widened(weight), widened(bias)},
                        {x.type(), each, each}, {{"epsilon", epsilon}}));
  }
  const Value centered = grouped(x, groups) - mean;
  const Value scale = rsqrt(mean_along(centered * centered, {2}) + epsilon);
  const auto saved = [&](Value y) { return convert(reshape(y, {x.size(0), groups}), statistics); };
  return {with_parameters(reshape(centered * scale, x.shape()), weight, bias, x.dtype()),
          saved(mean), saved(scale)};
}

Values group_norm_backward(Value grad, Value x, Value mean, Value scale, Value weight,
                           int64_t /*samples*/, int64_t /*channels*/, int64_t /*pixels*/,
                           int64_t groups, const std::vector<bool>& wanted) {
  require(grad.type() == x.type(), "the gradient does not match");
  const DType statistics = mean.dtype();
  if (suits_group_kernel(x) && suits_widening_kernel({mean, scale, weight})) {
    const Shape saved{x.size(0), groups};
    require(groups > 0 && x.size(1) % groups == 0 && mean.shape() == saved &&
                scale.shape() == saved && (!weight || weight.shape() == Shape{x.size(1)}),
            "the statistics do not match");
    const Type each{DType::kF32, {x.size(0), x.size(1)}};
    Values grads = call_cpu_kernel("group_norm_backward", "n*,n*,,n*,n*->n*,n*,n*",
                                   {grad, x, widened(weight), widened(mean), widened(scale)},
                                   {x.type(), each, each});
    for (const int i : {1, 2}) grads[i] = reduce_sum(grads[i], {0});
    return only_wanted(with_statistics_as(statistics, grads), wanted);
  }
  scale = unsqueeze(widened(scale), 2);
  const Value unit = (grouped(x, groups) - unsqueeze(widened(mean), 2)) * scale;
  grad = widened(grad);
  const Value unit_grad = grouped(weight ? grad * by_channel(weight, x) : grad, groups);
  const Value x_grad =
      (unit_grad - mean_along(unit_grad, {2}) - unit * mean_along(unit_grad * unit, {2})) * scale;
  return only_wanted({with_parameters(reshape(x_grad, x.shape()), {}, {}, x.dtype()),
                      convert(sum_by_channel(grad * reshape(unit, x.shape())), statistics),
                      convert(sum_by_channel(grad), statistics)},
                     wanted);
}

INSTEP_LOWER("native_batch_norm", batch_norm);
INSTEP_LOWER("_native_batch_norm_legit", batch_norm);
INSTEP_LOWER("_native_batch_norm_legit.no_stats",
             [](Value x, Value weight, Value bias, bool is_training, const Number& momentum,
                double epsilon) {
               return batch_norm(x, weight, bias, {}, {}, is_training, momentum, epsilon);
             });
INSTEP_LOWER("_batch_norm_with_update", [](Value x, Value weight, Value bias, Value running_mean,
                                           Value running_variance, const Number& momentum,
                                           double epsilon) {
  Values all = batch_norm(x, weight, bias, running_mean, running_variance, true, momentum, epsilon);
  all.push_back(zeros(DType::kU8, {0}));  // cuDNN's workspace.
  return all;
});
INSTEP_LOWER("native_batch_norm_backward", batch_norm_backward);
INSTEP_LOWER("batch_norm_backward", batch_norm_backward);
INSTEP_LOWER("native_group_norm", group_norm);
INSTEP_LOWER("native_group_norm_backward", group_norm_backward);

}  // namespace
}  // namespace instep::lower
