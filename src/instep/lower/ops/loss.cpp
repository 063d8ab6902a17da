#include <ATen/core/Reduction.h>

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

Values nll_loss(Value scores, Value target, Value class_weights, int64_t reduction,
                int64_t ignored) {
  const Labels labels(scores, target, class_weights, ignored);
  context().check_indices(labels.label,
                          ~labels.counts | ((labels.label >= 0) & (labels.label < labels.classes)),
                          text("is not a label among ", labels.classes, " classes."));
  const Value rows = iota(context(), {DType::kI64, {labels.label.count(), 1}}, 0);
  const Value picked = gather(reshape(scores, {labels.label.count(), labels.classes}),
                              concatenate({rows, unsqueeze(labels.label, 1)}, 1));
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

Value nll_loss_backward(Value grad, Value scores, Value target, Value class_weights,
                        int64_t reduction, int64_t ignored, Value total) {
  const Labels labels(scores, target, class_weights, ignored);
  grad = widened(grad);
  if (reduction == at::Reduction::Mean) grad = grad / widened(total);
  const Value each = select(labels.counts, -grad * labels.weight, 0);
  const Value column = iota(context(), {DType::kI64, {each.count(), labels.classes}}, 1);
  const Value grads = select(equal(column, unsqueeze(labels.label, 1)), unsqueeze(each, 1), 0);
  return reshape(convert(grads, scores.dtype()), scores.shape());
}

Value mse_loss(Value x, Value target, int64_t reduction) {
  require_float(x);
  require_same_dtype({x, target});
  const Value error = widened(x) - widened(target);
  Value loss = error * error;
  if (reduction != at::Reduction::None) loss = reduce_sum(loss, dim_range(0, loss.rank()));
  if (reduction == at::Reduction::Mean) loss = loss / error.count();
  return convert(context().seal(loss), x.dtype());
}

Value mse_loss_backward(Value grad, Value x, Value target, int64_t reduction) {
  const double count = reduction == at::Reduction::Mean ? static_cast<double>(x.count()) : 1;
  return 2 / count * (x - target) * grad;
}

INSTEP_LOWER("nll_loss_forward", nll_loss);
INSTEP_LOWER("nll_loss_backward", nll_loss_backward);
INSTEP_LOWER("mse_loss", mse_loss);
INSTEP_POINTWISE("mse_loss_backward", kFloatOnly, mse_loss_backward);

}  // namespace
}  // namespace instep::lower
