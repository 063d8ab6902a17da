// PyTorch takes attention apart before it reaches a device that it does not know. This keeps it
// whole.

#include "instep/device/attention.h"

#include <algorithm>
#include <limits>

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ops/_scaled_dot_product_attention_math.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <ATen/ops/zeros.h>
#include <torch/library.h>

#include "instep/base/dropout.h"
#include "instep/device/device.h"
#include "instep/device/fused.h"

namespace instep::device {
namespace {

struct Options {
  double dropout;
  bool is_causal;
  std::optional<double> scale;
};

// Instep's op by PyTorch's formula, with the same weights dropped.
at::Tensor attend_by_formula(const variable_list& inputs, const at::Tensor& seeds,
                             Options options) {
  const at::Tensor& query = inputs[0];
  std::optional<at::Tensor> mask;
  if (inputs[3].defined()) mask = inputs[3];
  if (mask && mask->dtype() == at::kBool) {
    mask = at::zeros(mask->sizes(), query.options())
               .masked_fill(mask->logical_not(), -std::numeric_limits<double>::infinity());
  }
  const auto [output, weights] = at::_scaled_dot_product_attention_math(
      query, inputs[1], inputs[2], mask, 0, options.is_causal, std::nullopt, options.scale, true);
  if (!seeds.defined()) return output;
  static const OwnOp kept("instep::attention_kept");
  const at::Tensor is_kept = kept({seeds, query.size(2), inputs[1].size(2), options.dropout})[0];
  return weights.mul(is_kept)
      .div(1 - options.dropout)
      .matmul(inputs[2].repeat_interleave(query.size(1) / inputs[2].size(1), 1));
}

struct Attention : torch::autograd::Function<Attention> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& query,
                            const at::Tensor& key, const at::Tensor& value,
                            const std::optional<at::Tensor>& given_mask, Options options) {
    static const OwnOp attend("instep::attention");
    const at::Tensor mask = given_mask.value_or(at::Tensor());
    // With a seed for each head, a split of the heads draws what the whole does.
    at::Tensor seeds;
    if (options.dropout > 0)
      seeds = at::empty(query.sizes().slice(0, 2), query.options().dtype(at::kLong)).random_();
    const variable_list results =
        attend({query, key, value, mask, seeds, options.dropout, options.is_causal, options.scale});
    // A copy costs nothing, and lets the caller overwrite the result, as the formula would.
    context->save_for_backward({query, key, value, mask, seeds, results[0].clone(), results[1]});
    context->saved_data["options"] = std::tuple(options.dropout, options.is_causal, options.scale);
    return results[0];
  }

  static variable_list backward(AutogradContext* context, const variable_list& grads) {
    static const OwnOp differentiate("instep::attention_backward");
    const variable_list saved = context->get_saved_variables();
    const auto options = std::make_from_tuple<Options>(
        context->saved_data["options"].to<std::tuple<double, bool, std::optional<double>>>());
    variable_list results;
    if (c10::GradMode::is_enabled()) {
      results = differentiate_by_formula(
          {saved.begin(), saved.begin() + 4}, grads, [&](const variable_list& inputs) {
            return variable_list{attend_by_formula(inputs, saved[4], options)};
          });
    } else {
      const bool wants_mask_grad = saved[3].defined() && context->needs_input_grad(3);
      results = differentiate({saved[0], saved[1], saved[2], saved[3], saved[4], options.dropout,
                               options.is_causal, options.scale, grads[0], saved[5], saved[6],
                               wants_mask_grad});
    }
    results.emplace_back();
    return results;
  }
};

// For operands of [batch, heads, length, width].
bool fit_together(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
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
  if (!heads_fit || key.sizes().slice(0, 3) != value.sizes().slice(0, 3) ||
      query.size(0) != key.size(0) || query.size(3) != key.size(3)) {
    return false;
  }
  if (!mask.defined()) return true;
  const bool has_dtype = mask.dtype() == at::kBool || mask.dtype() == query.dtype() ||
                         (mask.dtype() == at::kFloat && query.dtype() != at::kDouble);
  return mask.is_xla() && mask.dim() >= 2 && has_dtype &&
         at::is_expandable_to(mask.sizes(),
                              {query.size(0), query.size(1), query.size(2), key.size(2)});
}

// Laid out once, for both passes.
std::optional<at::Tensor> as_argument(const at::Tensor& mask) {
  if (!mask.defined()) return std::nullopt;
  return mask.stride(-1) > 1 ? mask.contiguous() : mask;
}

// Undefined if neither fused op applies.
at::Tensor attend_whole(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                        const at::Tensor& mask, Options options, bool has_grouped_heads) {
  const bool has_no_batch = query.dim() == 3 && key.dim() == 3 && value.dim() == 3 &&
                            (!mask.defined() || mask.dim() <= 3);
  const auto batched = [&](const at::Tensor& x) { return has_no_batch ? x.unsqueeze(0) : x; };
  const std::array operands{batched(query), batched(key), batched(value), mask};
  if (!fit_together(operands[0], operands[1], operands[2], mask, has_grouped_heads)) return {};
  const bool learns_mask = mask.defined() && mask.requires_grad();
  const bool has_rows = query.stride(-1) == 1 && key.stride(-1) == 1 && value.stride(-1) == 1;
  // Just where eager takes it, since it treats a huge mask otherwise than the formula does.
  if (!has_no_batch && options.dropout == 0 && !learns_mask && key.size(3) == value.size(3) &&
      has_rows && (!mask.defined() || mask.dim() != 3)) {
    return std::get<0>(at::_scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0, options.is_causal, as_argument(mask), options.scale));
  }
  if (!are_ordinary(operands) || options.dropout < 0 || options.dropout > kMostDropout) return {};
  // Its plain form would leave the CPU waiting for the compiler.
  if (Device::at(query.device().index()).target().has_kernels && !suits_tuned_kernels(query))
    return {};
  const at::Tensor output =
      Attention::apply(operands[0], operands[1], operands[2], as_argument(mask), options);
  return has_no_batch ? output.squeeze(0).contiguous() : output;
}

}  // namespace

at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     const std::optional<at::Tensor>& given_mask, double dropout, bool is_causal,
                     std::optional<double> scale, bool has_grouped_heads) {
  const at::Tensor mask = given_mask.value_or(at::Tensor());
  if (!(is_causal && mask.defined()) && at::globalContext().userEnabledFlashSDP()) {
    at::Tensor output =
        attend_whole(query, key, value, mask, {dropout, is_causal, scale}, has_grouped_heads);
    if (output.defined()) return output;
  }
  return at::native::scaled_dot_product_attention(query, key, value, given_mask, dropout, is_causal,
                                                  scale, has_grouped_heads);
}

// parallel/context has the kernel for autograd's key.
TORCH_LIBRARY_IMPL(aten, XLA, library) { library.impl("scaled_dot_product_attention", attention); }

}  // namespace instep::device
