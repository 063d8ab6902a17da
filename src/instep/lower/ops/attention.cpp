// PyTorch's fused attention for the CPU serves as the op for every platform: it has a derivative,
// and saves one number a row for it instead of the scores. Instep's own op takes what that one does
// not: dropout, a mask with a gradient, and values of another width.

#include <cmath>

#include <torch/library.h>

#include "instep/base/dropout.h"
#include "instep/lower/arrays.h"
#include "instep/lower/kernel.h"
#include "instep/lower/ops/softmax.h"
#include "instep/lower/view.h"

namespace instep::lower {
namespace {

// Operands are [batch, heads, length, width]. Results are stored as [batch, length, heads, width],
// which is how models go on to read them.
const Dims kLengthFirst{0, 2, 1, 3};

Value dropout_chance(const Number& chance) {
  return chance.to(DType::kF32, Range{0, kMostDropout});
}

// See base/dropout.h. There is a seed for each sample and head.
Value kept_weights(Value seeds, int64_t queries, int64_t keys, const Number& chance) {
  require(seeds.rank() == 2 && seeds.dtype() == DType::kI64, "unsuitable seeds");
  const auto mixed = [&](Value half, int64_t count, int64_t dim) {
    Value bits = unsqueeze(unsqueeze(convert(half, DType::kU32), 2), 2) +
                 iota(context(), {DType::kU32, with_size({1, 1}, dim, count)}, dim);
    mix(bits);
    return bits;
  };
  seeds = bitcast(seeds, DType::kU64);
  Value bits = mixed(seeds, queries, 0) + mixed(seeds >> 32, keys, 1);
  mix(bits);
  return bits >= convert(dropout_chance(chance) * kDropoutRange, DType::kU32);
}

struct Attention {
  Attention(Value query, Value key, Value value, Value mask, bool is_causal,
            const std::optional<Number>& given_scale)
      : query(query), key(key), value(value), mask(mask), is_causal(is_causal) {
    require_float(query);
    const DType wide = arithmetic_dtype(query.dtype());
    scale = given_scale
                ? given_scale->to(wide)
                : constant(context(), wide, 1 / std::sqrt(static_cast<double>(query.size(-1))));
    require_same_dtype({query, key, value});
    require(query.rank() == 4 && key.rank() == 4 &&
                value.shape() == with_size(key.shape(), 3, value.size(3)) &&
                query.size(0) == key.size(0) && query.size(3) == key.size(3) && key.size(1) > 0 &&
                query.size(1) % key.size(1) == 0,
            "unsuitable operands");
    if (!mask) return;
    require(mask.rank() >= 2 && (mask.dtype() == query.dtype() || mask.dtype() == wide ||
                                 mask.dtype() == DType::kBool),
            "an unsuitable mask");
    broadcast_to(mask, pairs().shape);
  }

  // Makes it Instep's own op. The seeds are null without dropout.
  void extend(Value given_seeds, const Number& dropout) {
    is_pytorchs = false;
    if (!given_seeds) return;
    require(given_seeds.shape() == pick(query.shape(), {0, 1}), "unsuitable seeds");
    seeds = given_seeds;
    chance = dropout_chance(dropout);
    factors = select(kept_weights(seeds, query.size(2), key.size(2), dropout),
                     convert(1 / (1 - chance), scale.dtype()), 0);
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
    const Value hidden = lowest(context(), scores.dtype());
    if (mask) {
      scores = scores + (mask.dtype() == DType::kBool ? select(mask, 0, hidden)
                                                      : convert(mask, scores.dtype()));
    }
    if (!is_causal) return scores;
    const Type grid{DType::kI32, {query.size(2), key.size(2)}};
    return select(iota(context(), grid, 1) <= iota(context(), grid, 0), scores, hidden);
  }

  Value dropped(Value x) const { return factors ? x * factors : x; }

  // A number for each query, and one for each query and key.
  Type rows() const { return {scale.dtype(), pick(query.shape(), {0, 1, 2})}; }
  Type pairs() const { return {scale.dtype(), with_size(query.shape(), 3, key.size(2))}; }
  Type output_type() const { return {query.dtype(), with_size(query.shape(), 3, value.size(3))}; }

  bool suits_kernel() const {
    return (is_pytorchs ? suits_cpu_kernel : suits_tuned_kernel)({query, key, value});
  }

  Values call(const std::string& name, const Values& saved, std::vector<Type> results,
              const Dims& order) const {
    Values operands{query, key, value, mask, scale, seeds, chance};
    operands.insert(operands.end(), saved.begin(), saved.end());
    return call_cpu_kernel(
        name, operands, std::move(results),
        {{"is_causal", int64_t{is_causal}}, {"is_pytorchs", int64_t{is_pytorchs}}}, order);
  }

  Values forward() const {
    // PyTorch's plain formula, for which Instep's op stands, gives a contiguous result.
    const Dims in_order = dim_range(0, 4);
    const bool is_in_order =
        memory_order(query.shape(), context().strided(query).strides) == in_order;
    const Dims order = !is_pytorchs && is_in_order ? in_order : kLengthFirst;
    Values results;
    if (suits_kernel()) {
      results = call("attention", {}, {output_type(), rows()}, order);
    } else {
      const Softmax softmax(scores(), {3}, /*masked_rows_are_zero=*/true);
      const Value output = product(dropped(softmax.probabilities()), 3, per_query_head(value), 2);
      results = {context().stored_in_order(convert(output, query.dtype()), order),
                 reshape(softmax.log_sum_exp(), rows().shape)};
    }
    context().keep_exact(results[1]);
    return results;
  }

  // The last is that of the scores, or null.
  Values backward(Value grad, Value output, Value log_sum_exp, bool wants_mask_grad) const {
    require(grad.type() == output_type() && output.type() == output_type() &&
                log_sum_exp.type() == rows(),
            "the saved results do not match");
    Values grads = suits_kernel() ? backward_by_kernel({grad, output, log_sum_exp}, wants_mask_grad)
                                  : plain_backward(grad, output, log_sum_exp);
    for (Value& each : std::span(grads).first(3))
      each = context().stored_in_order(convert(each, query.dtype()), kLengthFirst);
    grads.resize(4);
    grads[3] = wants_mask_grad ? reshape(grads[3], pairs().shape) : Value();
    return grads;
  }

  Values backward_by_kernel(const Values& saved, bool wants_mask_grad) const {
    std::vector<Type> results = types_of({query, key, value});
    // The heads that share a key go to one thread, unless that would leave others idle.
    constexpr int64_t kFewestTasks = 8;
    const bool are_apart = key.size(0) * key.size(1) < kFewestTasks &&
                           key.size(1) < query.size(1) && suits_tuned_kernel({query});
    for (const int i : {1, 2}) {
      if (are_apart) results[i] = {DType::kF32, with_size(results[i].shape, 1, query.size(1))};
    }
    if (wants_mask_grad) results.push_back({DType::kF32, {element_count(pairs().shape)}});
    Values grads = call("attention_backward", saved, results, kLengthFirst);
    for (const int i : {1, 2}) {
      if (are_apart) grads[i] = per_key_head(grads[i]);
    }
    return grads;
  }

  Values plain_backward(Value grad, Value output, Value log_sum_exp) const {
    // Under a huge mask, log_sum_exp rounds to the peak, and only PyTorch's op may ignore that.
    const Value weights =
        is_pytorchs ? exp(scores() - unsqueeze(log_sum_exp, 3))
                    : Softmax(scores(), {3}, /*masked_rows_are_zero=*/true).probabilities();
    const Value weights_grad = dropped(product(grad, 3, per_query_head(value), 3));
    const Value expected = unsqueeze(reduce_sum(widened(grad) * widened(output), {3}), 3);
    const Value scores_grad = weights * (weights_grad - expected);
    const Value products_grad = scores_grad * scale;
    return {product(products_grad, 3, per_query_head(key), 2),
            per_key_head(product(products_grad, 2, query, 2)),
            per_key_head(product(dropped(weights), 2, grad, 2)), scores_grad};
  }

  Value query;
  Value key;
  Value value;
  Value mask;
  bool is_causal;
  Value scale;
  bool is_pytorchs = true;
  // These are null without dropout. The factors are those of the weights.
  Value seeds;
  Value chance;
  Value factors;
};

Attention pytorchs(Value query, Value key, Value value, double dropout, bool is_causal, Value mask,
                   const std::optional<Number>& scale) {
  require(dropout == 0 && key.shape() == value.shape(), "unsuitable operands");
  return {query, key, value, mask, is_causal, scale};
}

Values flash_attention(Value query, Value key, Value value, double dropout, bool is_causal,
                       Value mask, const std::optional<Number>& scale) {
  return pytorchs(query, key, value, dropout, is_causal, mask, scale).forward();
}

Values flash_attention_backward(Value grad, Value query, Value key, Value value, Value output,
                                Value log_sum_exp, double dropout, bool is_causal, Value mask,
                                const std::optional<Number>& scale) {
  Values grads = pytorchs(query, key, value, dropout, is_causal, mask, scale)
                     .backward(grad, output, log_sum_exp, false);
  grads.pop_back();
  return grads;
}

Values attention(Value query, Value key, Value value, Value mask, Value seeds,
                 const Number& dropout, bool is_causal, const std::optional<Number>& scale) {
  Attention call(query, key, value, mask, is_causal, scale);
  call.extend(seeds, dropout);
  return call.forward();
}

Values attention_backward(Value query, Value key, Value value, Value mask, Value seeds,
                          const Number& dropout, bool is_causal, const std::optional<Number>& scale,
                          Value grad, Value output, Value log_sum_exp, bool wants_mask_grad) {
  Attention call(query, key, value, mask, is_causal, scale);
  call.extend(seeds, dropout);
  return call.backward(grad, output, log_sum_exp, wants_mask_grad);
}

INSTEP_LOWER("_scaled_dot_product_flash_attention_for_cpu", flash_attention);
INSTEP_LOWER("_scaled_dot_product_flash_attention_for_cpu_backward", flash_attention_backward);
INSTEP_LOWER("instep::attention", attention);
INSTEP_LOWER("instep::attention_backward", attention_backward);
INSTEP_LOWER("instep::attention_kept", kept_weights);

}  // namespace

TORCH_LIBRARY_FRAGMENT(instep, library) {
  const std::string arguments =
      "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? seeds, float dropout, "
      "bool is_causal, float? scale";
  library.def(text("attention(", arguments, ") -> (Tensor, Tensor)").c_str());
  library.def(text("attention_backward(", arguments,
                   ", Tensor grad, Tensor output, Tensor log_sum_exp, bool wants_mask_grad) -> "
                   "(Tensor, Tensor, Tensor, Tensor)")
                  .c_str());
  library.def("attention_kept(Tensor seeds, int queries, int keys, float dropout) -> Tensor");
}

}  // namespace instep::lower
