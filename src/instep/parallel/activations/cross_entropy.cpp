// PyTorch's cross entropy would join logits that are split by class. This keeps them apart.

#include "instep/device/cross_entropy.h"

#include <torch/library.h>

#include "instep/parallel/activations/split.h"
#include "instep/parallel/layers.h"

namespace instep::parallel {
namespace {

bool can_stay_apart(const Split& split, const at::Tensor& logits, const at::Tensor& target) {
  const std::optional<Place> place = split.place_in(logits);
  return place && place->dim == 1 && place->period == logits.size(1) &&
         logits.is_floating_point() && target.scalar_type() == at::kLong &&
         target.device() == logits.device() && target.sizes() == logits.select(1, 0).sizes();
}

at::Tensor cross_entropy(const at::Tensor& logits, const at::Tensor& target,
                         const std::optional<at::Tensor>& weight, int64_t reduction,
                         c10::SymInt ignored, double smoothing) {
  const auto split = Split::of(logits);
  if (!split || (weight && weight->defined()) || !can_stay_apart(*split, logits, target)) {
    return device::cross_entropy(logits, target, weight, reduction, std::move(ignored), smoothing);
  }
  return vocabulary_cross_entropy(logits.movedim(1, -1), target, logits.size(1),
                                  ignored.expect_int(), reduction, smoothing, split->group())
      .to(logits.scalar_type());
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradXLA, library) {
  library.impl("cross_entropy_loss", cross_entropy);
}

}  // namespace instep::parallel
