// PyTorch's cross entropy would join logits that are split by class or by token. This keeps them
// apart.

#include "instep/device/cross_entropy.h"

#include <ATen/TensorOperators.h>
#include <ATen/core/Reduction.h>
#include <torch/library.h>

#include "instep/parallel/activations/split.h"
#include "instep/parallel/context/tokens.h"
#include "instep/parallel/layers.h"
#include "instep/parallel/regions.h"

namespace instep::parallel {
namespace {

bool has_a_label_for_each(const at::Tensor& logits, const at::Tensor& target) {
  return logits.dim() >= 2 && logits.is_floating_point() && target.scalar_type() == at::kLong &&
         target.device() == logits.device() && target.sizes() == logits.select(1, 0).sizes();
}

bool is_split_by_class(const Split& split, const at::Tensor& logits) {
  const std::optional<Place> place = split.place_in(logits);
  return split.axis() == Axis::kTensor && place && place->dim == 1 &&
         place->period == logits.size(1);
}

at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& target,
                         const std::optional<at::Tensor>& weight, int64_t reduction,
                         c10::SymInt ignored, double smoothing) {
  const auto split = Split::of(logits);
  const bool is_plain =
      split && !(weight && weight->defined()) && has_a_label_for_each(logits, target);
  // Each token's classes go last, as they lie.
  const at::Tensor rows = is_plain ? logits.movedim(1, -1) : logits;
  if (const auto share = is_plain ? TokenShare::of(rows) : std::nullopt) {
    const int64_t skipped = ignored.expect_int();
    const at::Tensor labels = share->take(target - skipped) + skipped;  // So is padding.
    const at::Tensor losses = cross_entropy(share->take(rows).movedim(-1, 1), labels, weight,
                                            at::Reduction::None, skipped, smoothing);
    if (reduction == at::Reduction::None) return share->show(losses);
    const at::Tensor wide = losses.to(c10::promoteTypes(losses.scalar_type(), at::kFloat));
    at::Tensor total = summed(wide.sum(), /*by_tokens=*/false, share->group);
    if (reduction == at::Reduction::Mean) total = total / target.ne(skipped).sum();
    return total.to(logits.scalar_type());
  }
  if (!is_plain || !is_split_by_class(*split, logits)) {
    return device::cross_entropy(logits, target, weight, reduction, std::move(ignored), smoothing);
  }
  return vocabulary_cross_entropy(rows, target, logits.size(1), ignored.expect_int(), reduction,
                                  smoothing, split->group())
      .to(logits.scalar_type());
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradXLA, library) {
  library.impl("cross_entropy_loss", cross_entropy);
}

}  // namespace instep::parallel
