// Attention over divided tokens, after Ulysses (Jacobs et al. 2023). The members trade their tokens
// for heads, so each runs the usual op on whole sequences. Any mask works, and causal work is even.

#include "instep/device/attention.h"

#include <numeric>

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

#include "instep/collective/run.h"
#include "instep/parallel/context/tokens.h"

namespace instep::parallel {
namespace {

using collective::Group;
using collective::Tensors;
using torch::autograd::AutogradContext;

// Operands are [batch, heads, length, width].
constexpr int64_t kHeads = 1;
constexpr int64_t kTokens = 2;

struct Traders {
  int64_t tensor_size() const { return std::max<int64_t>(std::ssize(tensor), 1); }
  int64_t size() const { return std::ssize(context) * tensor_size(); }

  Group context;
  // Those who have divided the heads already. It may be empty.
  Group tensor;
};

Place all_of_dim(int64_t dim, int64_t size, int64_t ranks) {
  return {.dim = dim, .run = (size + ranks - 1) / ranks, .period = size};
}

// The same values, divided in the other way.
at::Tensor traded(const at::Tensor& x, const Traders& traders, bool for_heads) {
  const int64_t ranks = std::ssize(traders.context);
  const int64_t length = x.size(kTokens);
  const Place by_tokens = all_of_dim(kTokens, length, ranks);
  const Place by_heads = all_of_dim(kHeads, x.size(kHeads) / traders.tensor_size(), ranks);
  at::Tensor local = own_part(x, for_heads ? by_tokens : by_heads, traders.context);
  if (!traders.tensor.empty()) {
    local = own_part(local, all_of_dim(kHeads, local.size(kHeads), traders.tensor_size()),
                     traders.tensor);
  }
  if (!for_heads && by_tokens.run * ranks > length)
    local = at::constant_pad_nd(local, {0, 0, 0, (by_tokens.run * ranks) - length});
  // In memory, heads lie inside tokens.
  local = collective::run({.name = "the trading of tokens and heads",
                           .kind = collective::Kind::kAllToAll,
                           .group = traders.context,
                           .split_dim = for_heads ? kTokens : kHeads,
                           .join_dim = for_heads ? kHeads : kTokens},
                          {local.transpose(kHeads, kTokens)})[0];
  if (for_heads && local.size(kHeads) > length) local = local.narrow(kHeads, 0, length).clone();
  local = local.transpose(kHeads, kTokens);
  const at::Tensor like = at::empty({2, 2, 2, 2}, at::kMeta).transpose(kHeads, kTokens);
  if (!traders.tensor.empty()) {
    const int64_t heads = local.size(kHeads) * traders.tensor_size();
    local =
        shown_whole(local, all_of_dim(kHeads, heads, traders.tensor_size()), traders.tensor, like);
  }
  return shown_whole(local, for_heads ? by_heads : by_tokens, traders.context, like,
                     Axis::kContext);
}

struct Trade : torch::autograd::Function<Trade> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const Traders& traders,
                            bool for_heads) {
    context->saved_data["trade"] = std::tuple(traders.context, traders.tensor, for_heads);
    return traded(x, traders, for_heads);
  }

  // NOLINTNEXTLINE(performance-unnecessary-value-param): autograd's signature.
  static Tensors backward(AutogradContext* context, Tensors grads) {
    const auto [outer, inner, for_heads] =
        context->saved_data["trade"].to<std::tuple<Group, Group, bool>>();
    return {apply(grads[0], Traders{outer, inner}, !for_heads), {}, {}};
  }
};

// Nothing if the heads cannot be divided among them. The op then joins its operands.
std::optional<Traders> traders_for(const at::Tensor& query) {
  const std::optional<TokenShare> share = TokenShare::of(query);
  if (!share || query.dim() != 4 ||
      share->place != all_of_dim(kTokens, query.size(kTokens), std::ssize(share->group))) {
    return std::nullopt;
  }
  Traders traders{.context = share->group};
  const at::Tensor local = own_part(query, share->place, share->group);
  if (const auto inner = Split::of(local)) {
    const Place by_heads = all_of_dim(kHeads, query.size(kHeads), std::ssize(inner->group()));
    if (inner->place_in(local) == by_heads) traders.tensor = inner->group();
  }
  return query.size(kHeads) % traders.size() == 0 ? std::optional(traders) : std::nullopt;
}

// A key or a value, with its heads copied if there are too few for each member to get its own.
at::Tensor by_heads(at::Tensor x, int64_t query_heads, const Traders& traders) {
  // Transformers copies them all for a batch with padding, and none for one without. In lockstep,
  // groups with other batches must still trade the same shapes.
  const collective::Replica& replica = collective::Replica::of(x);
  const bool copies_all = replica.is_in_lockstep() && std::ssize(replica.team()) > traders.size();
  const int64_t heads = copies_all ? query_heads : std::lcm(x.size(kHeads), traders.size());
  const int64_t copies = heads / x.size(kHeads);
  if (copies > 1) {
    const std::optional<TokenShare> share = TokenShare::of(x);
    const at::Tensor local = share ? share->take(x) : x;
    const at::Tensor copied = local.transpose(kHeads, kTokens)
                                  .unsqueeze(3)
                                  .expand({-1, -1, -1, copies, -1})
                                  .flatten(2, 3);
    x = copied.transpose(kHeads, kTokens);
    if (share) x = share->show(x);
  }
  return TokenShare::of(x) ? Trade::apply(x, traders, /*for_heads=*/true) : x;
}

at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const std::optional<at::Tensor>& mask, double dropout, bool is_causal,
                     std::optional<double> scale, bool has_grouped_heads) {
  const auto fits = [&](const at::Tensor& x) {
    if (x.dim() != 4 || x.numel() == 0) return false;
    const std::optional<TokenShare> share = TokenShare::of(x);
    return (!share || share->place.dim == kTokens) &&
           (has_grouped_heads ? query.size(kHeads) % x.size(kHeads) == 0
                              : query.size(kHeads) == x.size(kHeads));
  };
  const std::optional<Traders> traders = traders_for(query);
  if (!traders || !fits(key) || !fits(value))
    return device::attention(query, key, value, mask, dropout, is_causal, scale, has_grouped_heads);
  // One after another, since each is a collective.
  const at::Tensor own_query = Trade::apply(query, *traders, /*for_heads=*/true);
  const at::Tensor own_key = by_heads(key, query.size(kHeads), *traders);
  const at::Tensor own_value = by_heads(value, query.size(kHeads), *traders);
  return Trade::apply(device::attention(own_query, own_key, own_value, mask, dropout, is_causal,
                                        scale, has_grouped_heads),
                      *traders, /*for_heads=*/false);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradXLA, library) {
  library.impl("scaled_dot_product_attention", attention);
}

}  // namespace instep::parallel
