// PyTorch's fused attention for the CPU serves as the op for every platform: it has a derivative,
// and saves one number a row for it instead of the scores. Instep's own op takes what that one does
// not: dropout, a mask with a gradient, and values of another width.

#include <cmath>

#include <torch/library.h>

#include "instep/base/dropout.h"
#include "instep/lower/arrays.h"
#include "instep/lower/attention/cudnn.h"
#include "instep/lower/attention/formula.h"
#include "instep/lower/kernel.h"
#include "instep/lower/view.h"

namespace instep::lower {
namespace {

// Operands are [batch, heads, length, width]. Results are stored as [batch, length, heads, width],
// which is how models go on to read them.
const Dims kLengthFirst{0, 2, 1, 3};

Value dropout_chance(const Number& chance) {
  return chance.to(DType::kF32, Range{0, kMostDropout});
}

Attention attention_of(Value query, Value key, Value value, Value mask, bool is_causal,
                       const std::optional<Number>& scale) {
  require_float(query);
  require_same_dtype({query, key, value});
  require(query.rank() == 4 && key.rank() == 4 &&
              value.shape() == with_size(key.shape(), 3, value.size(3)) &&
              query.size(0) == key.size(0) && query.size(3) == key.size(3) && key.size(1) > 0 &&
              query.size(1) % key.size(1) == 0,
          "unsuitable operands");
  const DType wide = arithmetic_dtype(query.dtype());
  const double usual = 1 / std::sqrt(static_cast<double>(query.size(-1)));
  const Attention a{
      query,    key, value, mask, scale ? scale->to(wide) : constant(context(), wide, usual),
      is_causal};
  if (!mask) return a;
  require(mask.rank() >= 2 && (mask.dtype() == query.dtype() || mask.dtype() == wide ||
                               mask.dtype() == DType::kBool),
          "an unsuitable mask");
  broadcast_to(mask, a.pairs().shape);
  return a;
}

Attention pytorchs(Value query, Value key, Value value, double dropout, bool is_causal, Value mask,
                   const std::optional<Number>& scale) {
  require(dropout == 0 && key.shape() == value.shape(), "unsuitable operands");
  return attention_of(query, key, value, mask, is_causal, scale);
}

// The seeds are null without dropout.
Attention as_our_own(Attention a, Value seeds, const Number& dropout) {
  a.is_pytorchs = false;
  if (!seeds) return a;
  require(seeds.type() == Type{DType::kI64, pick(a.query.shape(), {0, 1})}, "unsuitable seeds");
  a.seeds = seeds;
  a.chance = dropout_chance(dropout);
  return a;
}

bool suits_kernel(const Attention& a) {
  return (a.is_pytorchs ? suits_cpu_kernel : suits_tuned_kernel)({a.query, a.key, a.value});
}

Values call_attention_kernel(const std::string& name, const Attention& a, const Values& saved,
                             const std::vector<Type>& results, const Dims& order) {
  Values operands{a.query, a.key, a.value, a.mask, a.scale, a.seeds, a.chance};
  operands.insert(operands.end(), saved.begin(), saved.end());
  const std::string rule =
      text("bh*,bh*,bh*,bh..,,bh,", saved.empty() ? "" : ",bh*,bh*,bh*", "->bh*,bh*,bh*,bh*");
  return call_cpu_kernel(
      name, rule, operands, results,
      {{"is_causal", int64_t{a.is_causal}}, {"is_pytorchs", int64_t{a.is_pytorchs}}}, order);
}

Values attend(const Attention& a) {
  // PyTorch's plain formula, for which Instep's op stands, gives a contiguous result.
  const Dims in_order = dim_range(0, 4);
  const bool is_in_order =
      memory_order(a.query.shape(), context().strided(a.query).strides) == in_order;
  const Dims order = !a.is_pytorchs && is_in_order ? in_order : kLengthFirst;
  const Values results = suits_kernel(a) ? call_attention_kernel("attention", a, {},
                                                                 {a.output_type(), a.rows()}, order)
                         : suits_cudnn(a) ? attend_by_cudnn(a)
                                          : attend_by_formula(a);
  context().keep_exact(results[1]);
  return {context().stored_in_order(results[0], order), results[1]};
}

Values differentiate_by_kernel(const Attention& a, const Saved& saved, bool wants_mask_grad) {
  std::vector<Type> results = types_of({a.query, a.key, a.value});
  // The heads that share a key go to one thread, unless that would leave others idle.
  constexpr int64_t kFewestTasks = 8;
  const bool are_apart = a.key.size(0) * a.key.size(1) < kFewestTasks &&
                         a.key.size(1) < a.query.size(1) && suits_tuned_kernel({a.query});
  for (const int i : {1, 2}) {
    if (are_apart) results[i] = {DType::kF32, with_size(results[i].shape, 1, a.query.size(1))};
  }
  if (wants_mask_grad) {
    results.push_back(
        {DType::kF32, {a.query.size(0), a.query.size(1), a.query.size(2) * a.key.size(2)}});
  }
  Values grads =
      call_attention_kernel("attention_backward", a, {saved.grad, saved.output, saved.log_sum_exp},
                            results, kLengthFirst);
  for (const int i : {1, 2}) {
    if (are_apart) grads[i] = a.per_key_head(grads[i]);
  }
  return grads;
}

// The last is that of the scores, or null.
Values differentiate(const Attention& a, const Saved& saved, bool wants_mask_grad) {
  require(saved.grad.type() == a.output_type() && saved.output.type() == a.output_type() &&
              saved.log_sum_exp.type() == a.rows(),
          "the saved results do not match");
  Values grads = suits_kernel(a)  ? differentiate_by_kernel(a, saved, wants_mask_grad)
                 : suits_cudnn(a) ? differentiate_by_cudnn(a, saved)
                                  : differentiate_by_formula(a, saved, wants_mask_grad);
  for (Value& each : std::span(grads).first(3))
    each = context().stored_in_order(convert(each, a.query.dtype()), kLengthFirst);
  grads.resize(4);
  grads[3] = wants_mask_grad ? reshape(grads[3], a.pairs().shape) : Value();
  return grads;
}

Values flash_attention(Value query, Value key, Value value, double dropout, bool is_causal,
                       Value mask, const std::optional<Number>& scale) {
  return attend(pytorchs(query, key, value, dropout, is_causal, mask, scale));
}

Values flash_attention_backward(Value grad, Value query, Value key, Value value, Value output,
                                Value log_sum_exp, double dropout, bool is_causal, Value mask,
                                const std::optional<Number>& scale) {
  Values grads = differentiate(pytorchs(query, key, value, dropout, is_causal, mask, scale),
                               {grad, output, log_sum_exp}, false);
  grads.pop_back();
  return grads;
}

Values attention(Value query, Value key, Value value, Value mask, Value seeds,
                 const Number& dropout, bool is_causal, const std::optional<Number>& scale) {
  return attend(
      as_our_own(attention_of(query, key, value, mask, is_causal, scale), seeds, dropout));
}

Values attention_backward(Value query, Value key, Value value, Value mask, Value seeds,
                          const Number& dropout, bool is_causal, const std::optional<Number>& scale,
                          Value grad, Value output, Value log_sum_exp, bool wants_mask_grad) {
  return differentiate(
      as_our_own(attention_of(query, key, value, mask, is_causal, scale), seeds, dropout),
      {grad, output, log_sum_exp}, wants_mask_grad);
}

Value attention_kept(Value seeds, int64_t queries, int64_t keys, const Number& dropout) {
  return kept_weights(seeds, scalar_like(seeds, 0), queries, keys, dropout_chance(dropout));
}

INSTEP_LOWER("_scaled_dot_product_flash_attention_for_cpu", flash_attention);
INSTEP_LOWER("_scaled_dot_product_flash_attention_for_cpu_backward", flash_attention_backward);
INSTEP_LOWER("instep::attention", attention);
INSTEP_LOWER("instep::attention_backward", attention_backward);
INSTEP_LOWER("instep::attention_kept", attention_kept);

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
