#include <ATen/core/Reduction.h>

#include "instep/lower/arrays.h"
#include "instep/lower/pointwise.h"

namespace instep::lower {
namespace {

// The labels of a negative log-likelihood loss, for scores of shape [samples, classes].
struct Labels {
  Labels(Value scores, Value target, Value class_weights, int64_t ignored)
      : classes(scores.size(-1)),
        label(convert(flatten(target), DType::kI64)),
        counts(not_equal(label, integer_constant(context(), DType::kI64, ignored))) {
    require_float(scores);
    require(scores.rank() <= 2 &&
                target.shape() == Shape(scores.shape().begin(), scores.shape().end() - 1),
            "the target's shape does not match");
    require(target.dtype() == DType::kI64 || target.dtype() == DType::kU8, "labels must be int64");
    require(!class_weights || class_weights.type() == Type{scores.dtype(), {classes}},
            "the weights do not match");
    const Value each = class_weights ? widened(gather(class_weights, unsqueeze(label, 1)))
                                     : scalar_like(widened(scores), 1);
    weight = select(counts, each, 0);
  }

  int64_t classes;
  Value label;
  Value counts;
  Value weight;
};

Values nll_of_rows(Value scores, Value target, Value class_weights, int64_t reduction,
                   int64_t ignored) {
  const Labels labels(scores, target, class_weights, ignored);
  const Value rows = reshape(scores, {labels.label.count(), labels.classes});
  const Value picked = flatten(take_along(rows, 1, unsqueeze(labels.label, 1)));
  Value loss = select(labels.counts, -widened(picked) * labels.weight, 0);
  Value total = reduce_sum(labels.weight, {0});
  if (reduction == at::Reduction::None && scores.rank() == 2) {
    total = scalar_like(total, 0);
  } else {
    loss = reduce_sum(loss, {0});
    if (reduction == at::Reduction::Mean) loss = loss / total;
  }
  return {convert(context().seal(loss), scores.dtype()), convert(total, scores.dtype())};
}

Values nll_loss(Value scores, Value target, Value class_weights, int64_t reduction,
                int64_t ignored) {
  check_labels(target, scores.size(-1), ignored);
  return nll_of_rows(scores, target, class_weights, reduction, ignored);
}

Value nll_loss_backward(Value grad, Value scores, Value target, Value class_weights,
                        int64_t reduction, int64_t ignored, Value total) {
  const Labels labels(scores, target, class_weights, ignored);
  grad = widened(grad);
  if (reduction == at::Reduction::Mean) grad = grad / widened(total);
  const Value each = select(labels.counts, -grad * labels.weight, 0);
  const Value column = places({each.count(), labels.classes}, 1);
  const Value grads = select(equal(column, unsqueeze(labels.label, 1)), unsqueeze(each, 1), 0);
  return reshape(convert(grads, scores.dtype()), scores.shape());
}

// Scores of shape [samples, classes, height, width] have a label for each pixel.
Value pixels_as_rows(Value scores, Value target) {
  require(scores.rank() == 4 && target.dtype() == DType::kI64 &&
              target.shape() == pick(scores.shape(), {0, 2, 3}),
          "the target's shape does not match");
  return reshape(move_dim(scores, 1, 3), {target.count(), scores.size(1)});
}

Values nll_loss_2d(Value scores, Value target, Value class_weights, int64_t reduction,
                   int64_t ignored) {
  check_labels(target, scores.size(1), ignored);
  Values loss = nll_of_rows(pixels_as_rows(scores, target), flatten(target), class_weights,
                            reduction, ignored);
  if (reduction == at::Reduction::None) loss[0] = reshape(loss[0], target.shape());
  return loss;
}

Value nll_loss_2d_backward(Value grad, Value scores, Value target, Value class_weights,
                           int64_t reduction, int64_t ignored, Value total) {
  const Value rows = nll_loss_backward(flatten(grad), pixels_as_rows(scores, target),
                                       flatten(target), class_weights, reduction, ignored, total);
  return move_dim(reshape(rows, pick(scores.shape(), {0, 2, 3, 1})), 3, 1);
}

// Gives each element's loss the reduction that the user asked for.
Value reduced(Value loss, int64_t reduction, DType dtype) {
  const int64_t count = loss.count();
  if (reduction != at::Reduction::None) loss = reduce_sum(loss, dim_range(0, loss.rank()));
  if (reduction == at::Reduction::Mean) loss = loss / count;
  return convert(context().seal(loss), dtype);
}

// The gradient of each element's loss.
Value unreduced(Value grad, int64_t reduction, Value x) {
  return reduction == at::Reduction::Mean ? grad / x.count() : grad;
}

Value error_of(Value x, Value target) {
  require_float(x);
  require_same_dtype({x, target});
  return widened(x) - widened(target);
}

Value mse_loss(Value x, Value target, int64_t reduction) {
  const Value error = error_of(x, target);
  return reduced(error * error, reduction, x.dtype());
}

Value smooth_l1_loss(Value x, Value target, int64_t reduction, const Number& width) {
  const Value size = abs(error_of(x, target));
  const Value beta = width.to(size.dtype(), Range{.low = 0});
  return reduced(select(size < beta, 0.5 * size * size / beta, size - 0.5 * beta), reduction,
                 x.dtype());
}

Value smooth_l1_loss_backward(Value grad, Value x, Value target, int64_t reduction, Value beta) {
  const Value error = x - target;
  return unreduced(grad, reduction, x) * select(abs(error) < beta, error / beta, sign(error));
}

Value huber_loss(Value x, Value target, int64_t reduction, const Number& width) {
  const Value size = abs(error_of(x, target));
  const Value delta = width.to(size.dtype(), Range{.low = std::numeric_limits<double>::min()});
  return reduced(select(size < delta, 0.5 * size * size, delta * (size - 0.5 * delta)), reduction,
                 x.dtype());
}

Value binary_cross_entropy(Value x, Value target, Value weight, int64_t reduction) {
  require_float(x);
  require_same_dtype({x, target});
  require(x.shape() == target.shape(), "the target's shape does not match");
  const Value p = widened(x);
  const Value t = widened(target);
  context().check_values((p >= 0) & (p <= 1), "all elements of input should be between 0 and 1");
  context().check_values((t >= 0) & (t <= 1), "all elements of target should be between 0 and 1");
  constexpr double kLeastLog = -100;
  Value loss = (t - 1) * maximum(log1p(-p), kLeastLog) - t * maximum(log(p), kLeastLog);
  if (weight) loss = loss * broadcast_to(convert(weight, p.dtype()), p.shape());
  return reduced(loss, reduction, x.dtype());
}

Value binary_cross_entropy_backward(Value grad, Value p, Value target, Value weight,
                                    int64_t reduction) {
  const Value each = unreduced(grad, reduction, p) * (p - target) / maximum((1 - p) * p, 1e-12);
  return weight ? each * weight : each;
}

// How far each wrong class comes inside the margin of the right one, and each sample's weight.
struct Margins {
  Margins(Value scores, Value target, const c10::Scalar& order, const Number& margin, Value weights)
      : is_squared(order.toDouble() == 2) {
    require_float(scores);
    require(scores.rank() <= 2 && scores.count() > 0 && target.rank() <= 1, "wrong ranks");
    require(target.dtype() == DType::kI64 && (is_squared || order.toDouble() == 1), "a wrong p");
    const int64_t classes = at_least_1d(scores).size(-1);
    require(!weights || weights.type() == Type{scores.dtype(), {classes}}, "wrong weights");
    const Value x = widened(reshape(scores, {target.count(), classes}));
    const Value label = unsqueeze(flatten(checked(target, classes)), 1);
    is_right = equal(places(x.shape(), 1), label);
    depth = select(is_right, 0, maximum(margin.to(x.dtype()) - take_along(x, 1, label) + x, 0));
    weight = (weights ? widened(take(weights, 0, label)) : scalar_like(x, 1)) / classes;
  }

  bool is_squared;
  Value is_right;
  Value depth;
  Value weight;
};

Value multi_margin_loss(Value scores, Value target, const c10::Scalar& order, const Number& margin,
                        Value weights, int64_t reduction) {
  const Margins m(scores, target, order, margin, weights);
  const Value loss = reduce_sum((m.is_squared ? m.depth * m.depth : m.depth) * m.weight, {1});
  return reduced(reshape(loss, target.shape()), reduction, scores.dtype());
}

Value multi_margin_loss_backward(Value grad, Value scores, Value target, const c10::Scalar& order,
                                 const Number& margin, Value weights, int64_t reduction) {
  const Margins m(scores, target, order, margin, weights);
  const Value slope = (m.is_squared ? 2 * m.depth : sign(m.depth)) * m.weight *
                      unsqueeze(flatten(unreduced(widened(grad), reduction, target)), 1);
  const Value grads = select(m.is_right, -keep_dims(reduce_sum(slope, {1}), {1}), slope);
  return reshape(convert(grads, scores.dtype()), scores.shape());
}

INSTEP_LOWER("nll_loss_forward", nll_loss);
INSTEP_LOWER("nll_loss_backward", nll_loss_backward);
INSTEP_LOWER("nll_loss2d_forward", nll_loss_2d);
INSTEP_LOWER("nll_loss2d_backward", nll_loss_2d_backward);
INSTEP_LOWER("mse_loss", mse_loss);
INSTEP_POINTWISE("mse_loss_backward", kFloatOnly,
                 [](Value grad, Value x, Value target, int64_t reduction) {
                   return 2 * (x - target) * unreduced(grad, reduction, x);
                 });
INSTEP_LOWER("smooth_l1_loss", smooth_l1_loss);
INSTEP_POINTWISE("smooth_l1_loss_backward", kFloatOnly, smooth_l1_loss_backward);
INSTEP_LOWER("huber_loss", huber_loss);
INSTEP_POINTWISE("huber_loss_backward", kFloatOnly,
                 [](Value grad, Value x, Value target, int64_t reduction, Value delta) {
                   return unreduced(grad, reduction, x) * clamp(x - target, -delta, delta);
                 });
INSTEP_LOWER("binary_cross_entropy", binary_cross_entropy);
INSTEP_POINTWISE("binary_cross_entropy_backward", kFloatOnly, binary_cross_entropy_backward);
INSTEP_LOWER("multi_margin_loss", multi_margin_loss);
INSTEP_LOWER("multi_margin_loss_backward", multi_margin_loss_backward);

}  // namespace
}  // namespace instep::lower
