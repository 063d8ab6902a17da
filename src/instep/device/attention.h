#pragma once

#include <ATen/core/Tensor.h>

namespace instep::device {

// PyTorch's scaled_dot_product_attention, as one op wherever a fused one applies.
at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const std::optional<at::Tensor>& given_mask, double dropout, bool is_causal,
                     std::optional<double> scale, bool has_grouped_heads);

}  // namespace instep::device
