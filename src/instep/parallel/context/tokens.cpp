#include "instep/parallel/context/tokens.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <torch/csrc/autograd/custom_function.h>

#include "instep/parallel/regions.h"

namespace instep::parallel {
namespace {

using collective::Tensors;
using torch::autograd::AutogradContext;

at::Tensor own_tokens(const at::Tensor& x, const TokenShare& share) {
  const auto [dim, run, period] = share.place;
  const at::Tensor part = own_part(x, share.place, share.group);
  if (!share.is_padded()) return part.clone();
  hlo::Shape along_dim(x.dim(), 1);
  along_dim[dim] = -1;
  const at::Tensor in_run = at::arange(part.size(dim), x.options().dtype(at::kLong)) % run;
  return part.masked_fill(in_run.ge(period - (own_rank(x, share.group) * run)).view(along_dim), 0);
}

// Each direction is the other's derivative.
struct TokenMapping : torch::autograd::Function<TokenMapping> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x, const TokenShare& share,
                            bool takes) {
    const auto [dim, run, period] = share.place;
    context->saved_data["place"] = std::vector{dim, run, period};
    context->saved_data["group"] = share.group;
    context->saved_data["takes"] = takes;
    return takes ? own_tokens(x, share)
                 : shown_whole(x.clone(), share.place, share.group, {}, Axis::kContext);
  }

  // NOLINTNEXTLINE(performance-unnecessary-value-param): autograd's signature.
  static Tensors backward(AutogradContext* context, Tensors grads) {
    auto& saved = context->saved_data;
    const std::vector<int64_t> place = saved["place"].toIntVector();
    const TokenShare share{{place[0], place[1], place[2]}, saved["group"].toIntVector()};
    return {apply(grads[0], share, !saved["takes"].toBool()), {}, {}};
  }
};

}  // namespace

std::optional<TokenShare> TokenShare::of(const at::Tensor& x) {
  const auto split = Split::of(x);
  if (!split || split->axis() != Axis::kContext) return std::nullopt;
  const std::optional<Place> place = split->place_in(x);
  if (!place || place->dim == x.dim() - 1) return std::nullopt;
  return TokenShare{*place, split->group()};
}

at::Tensor TokenShare::take(const at::Tensor& x) const {
  return TokenMapping::apply(x, *this, /*takes=*/true);
}

at::Tensor TokenShare::show(const at::Tensor& local) const {
  return TokenMapping::apply(local, *this, /*takes=*/false);
}

at::Tensor divided_by_tokens(const at::Tensor& x, const collective::Group& group) {
  const int64_t ranks = std::ssize(group);
  // With one token each, nothing in a part's layout would tell which dimension that is.
  if (TokenShare::of(x) || x.dim() < 2 || x.numel() == 0 || x.size(-2) <= ranks) return x;
  const TokenShare share{{x.dim() - 2, (x.size(-2) + ranks - 1) / ranks, x.size(-2)}, group};
  return share.show(share.take(x));
}

}  // namespace instep::parallel
