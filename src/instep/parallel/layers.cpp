#include "instep/parallel/layers.h"

#include <limits>

#include <ATen/TensorOperators.h>
#include <ATen/core/Reduction.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/nll_loss.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/where.h>

#include "instep/collective/ops.h"
#include "instep/parallel/activations/split.h"
#include "instep/parallel/partial_gradients.h"
#include "instep/parallel/regions.h"

namespace instep::parallel {
namespace {

using collective::Group;
using collective::Reduce;

// Where some words of a vocabulary lie among this rank's `rows`.
struct Words {
  Words(const at::Tensor& ids, int64_t vocabulary, int64_t rows, const Group& group) {
    // The look-up checks the range, which no rank's own part could.
    const at::Tensor checked =
        at::arange(vocabulary, ids.options().dtype(at::kLong)).index_select(0, ids.flatten());
    const at::Tensor place = checked.view(ids.sizes()) - own_rank(ids, group) * rows;
    is_foreign = place.lt(0) | place.ge(rows);
    row = place.masked_fill(is_foreign, 0);
  }

  at::Tensor row;
  at::Tensor is_foreign;
};

}  // namespace

at::Tensor column_linear(const at::Tensor& x, const at::Tensor& weight,
                         const std::optional<at::Tensor>& bias, Tokens tokens, bool feeds_row,
                         const Group& group) {
  device::join(x);  // An op by parts takes its other operands for equal on all ranks.
  at::Tensor y = at::linear(brought_inside(x, tokens == Tokens::kDivided, group), weight, bias);
  mark_own_part(y);
  if (!feeds_row) return y;
  draw_apart(true, group);
  return marked_inside(y);
}

at::Tensor row_linear(const at::Tensor& x, const at::Tensor& weight,
                      const std::optional<at::Tensor>& bias, Tokens tokens, const Group& group) {
  TORCH_CHECK_VALUE(x.size(-1) == weight.size(1), "A row-parallel layer holds ", weight.size(1),
                    " input features on this replica, but its input has shape ", x.sizes(),
                    ". Make the layer before it column-parallel, or pass input_is_parallel=False.");
  device::join(x);
  const at::Tensor y =
      summed(at::linear(leaving_region(x, group), weight), tokens == Tokens::kDivided, group);
  draw_apart(false, group);
  return bias ? y + bias->to(y.scalar_type()) : y;
}

at::Tensor gather_features(const at::Tensor& x, int64_t features, int64_t parts,
                           const Group& group) {
  const at::Tensor whole =
      gather_from_region(x.unflatten(-1, {parts, x.size(-1) / parts}), -1, group);
  // A gathered tensor is the caller's to write to, even if one rank held it all.
  return whole.flatten(-2).narrow(-1, 0, features).clone(at::MemoryFormat::Contiguous);
}

at::Tensor vocabulary_embedding(const at::Tensor& ids, const at::Tensor& weight, int64_t vocabulary,
                                std::optional<int64_t> padding, const Group& group) {
  const Words words(ids, vocabulary, weight.size(0), group);
  at::Tensor own = at::embedding(weight, words.row).masked_fill(words.is_foreign.unsqueeze(-1), 0);
  if (padding) own = at::where(ids.eq(*padding).unsqueeze(-1), own.detach(), own);
  return summed(own, /*by_tokens=*/false, group);
}

at::Tensor vocabulary_cross_entropy(const at::Tensor& given, const at::Tensor& target,
                                    int64_t vocabulary, int64_t ignored, int64_t reduction,
                                    double smoothing, const Group& given_group) {
  const auto split = Split::of(given);
  const Group& group = split ? split->group() : given_group;
  const bool is_whole =
      given.dim() > 0 && given.size(-1) == vocabulary && (split || is_whole_of_parts(given));
  const at::Tensor logits = is_whole ? own_features(given, group) : given;
  constexpr std::string_view kCall = "vocab_parallel_cross_entropy";
  const int64_t ranks =
      std::ssize(collective::resolve(group, collective::Replica::of(logits), kCall));
  const int64_t classes = (vocabulary + ranks - 1) / ranks;
  TORCH_CHECK_VALUE(logits.dim() > 0 && logits.size(-1) == classes, kCall, ": each of ", ranks,
                    " replicas holds ", classes, " of ", vocabulary,
                    " classes, but the logits have shape ", logits.sizes(),
                    ". Gathered logits go to torch.nn.functional.cross_entropy.");
  TORCH_CHECK_VALUE(target.scalar_type() == at::kLong &&
                        target.sizes() == logits.sizes().slice(0, logits.dim() - 1),
                    kCall, ": logits of shape ", logits.sizes(),
                    " need an int64 label for each row, not ", target.scalar_type(), target.sizes(),
                    ".");
  TORCH_CHECK_VALUE(smoothing >= 0 && smoothing <= 1, kCall,
                    ": label_smoothing must be from 0 to 1, not ", smoothing, ".");
  draw_apart(false, group);

  const at::Tensor is_ignored = target.flatten().eq(ignored);
  const Words labels(target.flatten().masked_fill(is_ignored, 0), vocabulary, classes, group);
  const at::Tensor is_padding =
      at::arange(classes, target.options()).ge(vocabulary - own_rank(logits, group) * classes);
  const auto with_padding = [&](const at::Tensor& x, double value) {
    return vocabulary % ranks == 0 ? x : x.masked_fill(is_padding, value);
  };
  const at::Tensor scores =
      with_padding(leaving_region(logits, group)
                       .reshape({target.numel(), classes})
                       .to(c10::promoteTypes(logits.scalar_type(), at::kFloat)),
                   -std::numeric_limits<double>::infinity());

  // Everything is taken relative to the largest logit, so that large ones lose no digits.
  const at::Tensor top =
      collective::all_reduce({scores.detach().amax(1, /*keepdim=*/true)}, Reduce::kMax, group)[0];
  const at::Tensor shifted = scores - top;
  at::Tensor wanted =
      -at::nll_loss(shifted, labels.row, {}, at::Reduction::None).masked_fill(labels.is_foreign, 0);
  if (smoothing > 0) {
    wanted = wanted * (1 - smoothing) +
             with_padding(shifted, 0).sum(1) * (smoothing / static_cast<double>(vocabulary));
  }
  const at::Tensor sums =
      summed(at::stack({shifted.exp().sum(1), wanted}), /*by_tokens=*/false, group);
  const at::Tensor losses = (sums[0].log() - sums[1]).masked_fill(is_ignored, 0);

  if (reduction == at::Reduction::None) return losses.view(target.sizes());
  if (reduction == at::Reduction::Sum) return losses.sum();
  // With no label at all, eager's loss is NaN and its gradient zero, as here.
  return losses.sum() / is_ignored.logical_not().sum();
}

}  // namespace instep::parallel
