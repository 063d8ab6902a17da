// PyTorch takes attention apart before it reaches a device that it does not know. This keeps it
// whole where the fused op applies.

#include <algorithm>
#include <limits>

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

namespace instep::device {
namespace {

bool can_fuse(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
              const at::Tensor& mask, bool has_grouped_heads) {
  const auto is_like_query = [&](const at::Tensor& x) {
    return x.dim() == 4 && x.numel() > 0 && x.is_xla() && x.dtype() == query.dtype();
  };
  if (!query.is_floating_point() || !is_like_query(query) || !is_like_query(key) ||
      !is_like_query(value)) {
    return false;
  }
  const bool heads_fit =
      has_grouped_heads ? query.size(1) % key.size(1) == 0 : query.size(1) == key.size(1);
  if (!heads_fit || key.sizes() != value.sizes() || query.size(0) != key.size(0) ||
      query.size(3) != key.size(3)) {
    return false;
  }
  return !mask.defined() || (mask.is_xla() && !mask.requires_grad() && mask.dim() >= 2 &&
                             (mask.dtype() == at::kBool || mask.dtype() == query.dtype()) &&
                             at::is_expandable_to(mask.sizes(), {query.size(0), query.size(1),
                                                                 query.size(2), key.size(2)}));
}

at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const std::optional<at::Tensor>& given_mask, double dropout, bool is_causal,
                     std::optional<double> scale, bool has_grouped_heads) {
  at::Tensor mask = given_mask.value_or(at::Tensor());
  if (dropout != 0 || (is_causal && mask.defined()) || !at::globalContext().userEnabledFlashSDP() ||
      !can_fuse(query, key, value, mask, has_grouped_heads)) {
    return at::native::scaled_dot_product_attention(query, key, value, given_mask, dropout,
                                                    is_causal, scale, has_grouped_heads);
  }
  if (mask.defined() && mask.dtype() == at::kBool) {
    mask =
        at::where(mask, at::zeros({}, query.options()), -std::numeric_limits<double>::infinity());
  }
  return std::get<0>(at::_scaled_dot_product_flash_attention_for_cpu(
      query, key, value, dropout, is_causal, mask.defined() ? std::optional(mask) : std::nullopt,
      scale));
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradXLA, library) {
  library.impl("scaled_dot_product_attention", attention);
}

TORCH_LIBRARY_IMPL(aten, XLA, library) { library.impl("scaled_dot_product_attention", attention); }

}  // namespace instep::device
