// PyTorch's fused attention for the CPU serves as the op for every platform: it has a derivative,
// and saves one number a row for it instead of the scores.

#include <cmath>

#include "instep/lower/kernel.h"
#include "instep/lower/ops/softmax.h"

namespace instep::lower {
namespace {

// Operands are [batch, heads, length, width]. Results are stored as [batch, length, heads, width],
// which is how models go on to read them.
const Dims kLengthFirst{0, 2, 1, 3};

struct Attention {
  Attention(Value query, Value key, Value value, double dropout, bool is_causal, Value mask,
            const std::optional<Number>& given_scale)
      : query(query), key(key), value(value), mask(mask), is_causal(is_causal) {
    require_float(query);
    const DType wide = arithmetic_dtype(query.dtype());
    scale = given_scale
                ? given_scale->to(wide)
                : constant(context(), wide, 1 / std::sqrt(static_cast<double>(query.size(-1))));
    require_same_dtype({query, key, value});
    require(query.rank() == 4 && key.rank() == 4 && key.shape() == value.shape() &&
                query.size(0) == key.size(0) && query.size(3) == key.size(3) && key.size(1) > 0 &&
                query.size(1) % key.size(1) == 0 && dropout == 0,
            "unsuitable operands");
    if (!mask) return;
    require(mask.rank() >= 2 &&
                (mask.dtype() == query.dtype() || mask.dtype() == arithmetic_dtype(query.dtype())),
            "an unsuitable mask");
    broadcast_to(mask, {query.size(0), query.size(1), query.size(2), key.size(2)});
  }

  // Gives each query head its own copy of the key or value head that it shares.
  Value per_query_head(Value x) const {
    Shape shape = x.shape();
    shape.insert(shape.begin() + 2, query.size(1) / x.size(1));
    return reshape(broadcast_to(unsqueeze(x, 2), shape),
                   {x.size(0), query.size(1), x.size(2), x.size(3)});
  }

  Value per_key_head(Value x) const {
    return reduce_sum(
        reshape(x, {x.size(0), key.size(1), x.size(1) / key.size(1), x.size(2), x.size(3)}), {2});
  }

  // Contracts one dimension of each, for every head.
  Value product(Value a, int64_t a_dim, Value b, int64_t b_dim) const {
    return dot_general(convert(a, query.dtype()), {{0, 1}, {a_dim}}, convert(b, query.dtype()),
                       {{0, 1}, {b_dim}}, arithmetic_dtype(query.dtype()));
  }

  Value scores() const {
    Value scores = product(query, 3, per_query_head(key), 3) * scale;
    if (mask) scores = scores + convert(mask, scores.dtype());
    if (!is_causal) return scores;
    const Type grid{DType::kI32, {query.size(2), key.size(2)}};
    return select(iota(context(), grid, 1) <= iota(context(), grid, 0), scores,
                  lowest(context(), scores.dtype()));
  }

  // A number for each query.
  Type rows() const { return {arithmetic_dtype(query.dtype()), pick(query.shape(), {0, 1, 2})}; }

  bool suits_kernel() const { return suits_cpu_kernel({query, key, value, mask}); }

  KernelAttributes attributes() const { return {{"is_causal", int64_t{is_causal ? 1 : 0}}}; }

  Value query;
  Value key;
  Value value;
  Value mask;
  bool is_causal;
  Value scale;
};

Value stored_length_first(Value x) { return context().stored_in_order(x, kLengthFirst); }

Values attention(Value query, Value key, Value value, double dropout, bool is_causal, Value mask,
                 const std::optional<Number>& scale) {
  const Attention call(query, key, value, dropout, is_causal, mask, scale);
  if (call.suits_kernel()) {
    return call_cpu_kernel("attention", {query, key, value, mask, call.scale},
                           {query.type(), call.rows()}, call.attributes(), kLengthFirst);
  }
  const Softmax softmax(call.scores(), {3}, /*masked_rows_are_zero=*/true);
  const Value output = call.product(softmax.probabilities(), 3, call.per_query_head(value), 2);
  return {stored_length_first(convert(output, query.dtype())),
          reshape(softmax.log_sum_exp(), call.rows().shape)};
}

Values attention_backward(Value grad, Value query, Value key, Value value, Value output,
                          Value log_sum_exp, double dropout, bool is_causal, Value mask,
                          const std::optional<Number>& scale) {
  const Attention call(query, key, value, dropout, is_causal, mask, scale);
  require(grad.type() == query.type() && output.type() == query.type() &&
              log_sum_exp.type() == call.rows(),
          "the saved results do not match");
  if (call.suits_kernel()) {
    return call_cpu_kernel("attention_backward",
                           {query, key, value, mask, call.scale, grad, output, log_sum_exp},
                           types_of({query, key, value}), call.attributes(), kLengthFirst);
  }
  const Value weights = exp(call.scores() - unsqueeze(log_sum_exp, 3));
  const Value weights_grad = call.product(grad, 3, call.per_query_head(value), 3);
  const Value expected = unsqueeze(reduce_sum(widened(grad) * widened(output), {3}), 3);
  const Value scores_grad = weights * (weights_grad - expected) * call.scale;
  Values grads{call.product(scores_grad, 3, call.per_query_head(key), 2),
               call.per_key_head(call.product(scores_grad, 2, query, 2)),
               call.per_key_head(call.product(weights, 2, grad, 2))};
  for (Value& each : grads) each = stored_length_first(convert(each, query.dtype()));
  return grads;
}

INSTEP_LOWER("_scaled_dot_product_flash_attention_for_cpu", attention);
INSTEP_LOWER("_scaled_dot_product_flash_attention_for_cpu_backward", attention_backward);

}  // namespace
}  // namespace instep::lower
