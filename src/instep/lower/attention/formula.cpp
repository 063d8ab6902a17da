#include "instep/lower/attention/formula.h"

#include "instep/base/dropout.h"
#include "instep/hlo/loop.h"
#include "instep/lower/arrays.h"
#include "instep/lower/ops/softmax.h"

namespace instep::lower {
namespace {

constexpr int64_t kBlockHeight = 512;
constexpr int64_t kLongestWhole = 2 * kBlockHeight;
// A loop's shapes are fixed, so a causal attention has several, each with the keys that it may see.
constexpr int64_t kCausalLoops = 4;

// Some queries of an attention, from `first` on.
struct Queries : Attention {
  // Gives each query head its own copy of the key or value head that it shares.
  Value per_query_head(Value x) const {
    Shape shape = x.shape();
    shape.insert(shape.begin() + 2, query.size(1) / x.size(1));
    return reshape(broadcast_to(unsqueeze(x, 2), shape),
                   {x.size(0), query.size(1), x.size(2), x.size(3)});
  }

  // Contracts one dimension of each, for every head.
  Value product(Value a, int64_t a_dim, Value b, int64_t b_dim) const {
    return dot_general(convert(a, query.dtype()), {{0, 1}, {a_dim}}, convert(b, query.dtype()),
                       {{0, 1}, {b_dim}}, scale.dtype());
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
    return select(iota(context(), grid, 1) <= iota(context(), grid, 0) + convert(first, grid.dtype),
                  scores, hidden);
  }

  Softmax softmax() const { return {scores(), {3}, /*masked_rows_are_zero=*/true}; }

  Value dropped(Value x) const {
    if (!seeds) return x;
    return x * select(kept_weights(seeds, first, query.size(2), key.size(2), chance),
                      convert(1 / (1 - chance), scale.dtype()), 0);
  }

  Value first;
};

// Arrays with a row for each query, and sums over the queries with a row for each key.
struct Results {
  Values for_queries;
  Values for_keys;
};

// It gets a block, and those rows of some other arrays.
using Body = std::function<Results(const Queries&, const Values& for_queries)>;

Values corner_at(Value first, int64_t dim, int64_t rank) {
  Values corner(rank, scalar_like(first, 0));
  corner[dim] = first;
  return corner;
}

Value rows_from(Value first, int64_t height, Value x, int64_t dim) {
  return dynamic_slice(x, corner_at(first, dim, x.rank()), with_size(x.shape(), dim, height));
}

Results run_block(Attention a, Values given, Value first, int64_t height, const Body& body) {
  if (a.mask && a.mask.size(-2) > 1) a.mask = rows_from(first, height, a.mask, a.mask.rank() - 2);
  a.query = rows_from(first, height, a.query, 2);
  for (Value& x : given) x = rows_from(first, height, x, 2);
  return body({a, first}, given);
}

// For the queries [begin, end), which are whole blocks of that height.
Results run_loop(Attention a, Values given, int64_t begin, int64_t end, int64_t height,
                 const Body& body) {
  if (a.is_causal && end < a.key.size(2)) {
    for (Value* x : {&a.key, &a.value}) *x = slice_dim(*x, 2, 0, end);
    if (a.mask && a.mask.size(-1) > 1) a.mask = slice_dim(a.mask, a.mask.rank() - 1, 0, end);
  }
  // Only its types are used.
  Results all = run_block(a, given, integer_constant(context(), DType::kI64, 0), height, body);
  for (Value& x : all.for_queries) x = zeros(x.dtype(), with_size(x.shape(), 2, end - begin));
  for (Value& x : all.for_keys) x = zeros(x.dtype(), x.shape());

  // A loop's body sees only its state, so these stand for that while it is built.
  std::vector<Value*> carried{&a.query, &a.key, &a.value, &a.mask, &a.scale, &a.seeds, &a.chance};
  std::erase_if(carried, [](const Value* x) { return !*x; });
  for (Values* some : {&given, &all.for_queries, &all.for_keys}) {
    for (Value& x : *some) carried.push_back(&x);
  }
  const auto state = [&] {
    Values values;
    for (const Value* x : carried) values.push_back(*x);
    return values;
  };
  const auto adopt = [&](const Values& values) {
    for (size_t i = 0; i < carried.size(); ++i) *carried[i] = values[i];
  };
  adopt(for_loop((end - begin) / height, state(), [&](Value turn, const Values& now) {
    adopt(now);
    const Results own = run_block(a, given, turn * height + begin, height, body);
    for (size_t i = 0; Value& x : all.for_queries)
      x = dynamic_update_slice(x, own.for_queries[i++], corner_at(turn * height, 2, x.rank()));
    for (size_t i = 0; Value& x : all.for_keys) x = x + own.for_keys[i++];
    return state();
  }));
  return all;
}

Results run_whole(const Attention& a, const Values& given, const Body& body) {
  return body({a, integer_constant(context(), DType::kI64, 0)}, given);
}

Results run_in_blocks(const Attention& a, const Values& given, const Body& body) {
  const int64_t length = a.query.size(2);
  if (length <= kLongestWhole) return run_whole(a, given, body);
  const int64_t blocks = length / kBlockHeight;
  const int64_t loops = a.is_causal ? std::min(kCausalLoops, blocks) : 1;
  std::vector<Results> parts;
  for (int64_t i = 0; i < loops; ++i) {
    parts.push_back(run_loop(a, given, blocks * i / loops * kBlockHeight,
                             blocks * (i + 1) / loops * kBlockHeight, kBlockHeight, body));
  }
  if (const int64_t rest = length % kBlockHeight; rest > 0)
    parts.push_back(run_loop(a, given, length - rest, length, rest, body));

  Results all;
  for (size_t i = 0; i < parts[0].for_queries.size(); ++i) {
    Values rows;
    for (const Results& part : parts) rows.push_back(part.for_queries[i]);
    all.for_queries.push_back(concatenate(rows, 2));
  }
  for (size_t i = 0; i < parts[0].for_keys.size(); ++i) {
    Value sum;
    for (const Results& part : parts) {
      Value x = part.for_keys[i];
      x = pad(x, scalar_like(x, 0), Shape(4, 0), {0, 0, a.key.size(2) - x.size(2), 0});
      sum = sum ? sum + x : x;
    }
    all.for_keys.push_back(sum);
  }
  return all;
}

}  // namespace

Values attend_by_formula(const Attention& attention) {
  const auto attend = [](const Queries& a, const Values& /*given*/) {
    const Softmax softmax = a.softmax();
    const Value output =
        a.product(a.dropped(softmax.probabilities()), 3, a.per_query_head(a.value), 2);
    return Results{
        {convert(output, a.query.dtype()), reshape(softmax.log_sum_exp(), a.rows().shape)}};
  };
  return run_in_blocks(attention, {}, attend).for_queries;
}

Values differentiate_by_formula(const Attention& attention, const Saved& saved, bool wants_scores) {
  const auto differentiate = [=](const Queries& a, const Values& given) {
    const Saved own{given[0], given[1], given[2]};
    // Under a huge mask, log_sum_exp rounds to the peak, and only PyTorch's op may ignore that.
    const Value weights = a.is_pytorchs ? exp(a.scores() - unsqueeze(own.log_sum_exp, 3))
                                        : a.softmax().probabilities();
    const Value weights_grad = a.dropped(a.product(own.grad, 3, a.per_query_head(a.value), 3));
    const Value expected = unsqueeze(reduce_sum(widened(own.grad) * widened(own.output), {3}), 3);
    const Value scores_grad = weights * (weights_grad - expected);
    const Value products_grad = scores_grad * a.scale;
    Results grads{
        {convert(a.product(products_grad, 3, a.per_query_head(a.key), 2), a.query.dtype())},
        {a.per_key_head(a.product(products_grad, 2, a.query, 2)),
         a.per_key_head(a.product(a.dropped(weights), 2, own.grad, 2))}};
    if (wants_scores) grads.for_queries.push_back(scores_grad);
    return grads;
  };
  const auto [for_queries, for_keys] = (wants_scores ? run_whole : run_in_blocks)(
      attention, {saved.grad, saved.output, saved.log_sum_exp}, differentiate);
  return {for_queries[0], for_keys[0], for_keys[1], wants_scores ? for_queries[1] : Value()};
}

Value kept_weights(Value seeds, Value first, int64_t queries, int64_t keys, Value chance) {
  require(seeds.rank() == 2 && seeds.dtype() == DType::kI64, "unsuitable seeds");
  const auto mixed = [&](Value half, int64_t count, int64_t dim) {
    Value bits = unsqueeze(unsqueeze(convert(half, DType::kU32), 2), 2) +
                 iota(context(), {DType::kU32, with_size({1, 1}, dim, count)}, dim);
    mix(bits);
    return bits;
  };
  seeds = bitcast(seeds, DType::kU64);
  Value bits = mixed(seeds + convert(first, DType::kU64), queries, 0) + mixed(seeds >> 32, keys, 1);
  mix(bits);
  return bits >= convert(chance * kDropoutRange, DType::kU32);
}

}  // namespace instep::lower
