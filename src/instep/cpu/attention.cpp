#include <ATen/core/Tensor.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward_cpu_dispatch.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_cpu_dispatch.h>

#include "instep/cpu/kernel.h"

namespace instep::cpu {
namespace {

// The operands for some of the samples.
struct Samples {
  Samples(const Kernel& kernel, int64_t begin, int64_t end)
      : kernel(kernel),
        begin(begin),
        end(end),
        is_causal(kernel.call.attribute<int64_t>("is_causal") != 0),
        scale(kernel.call.attribute<double>("scale")) {}

  at::Tensor input(size_t i) const {
    const at::Tensor x = kernel.inputs[i].slice(0, begin, end);
    return x.stride(-1) == 1 ? x : x.contiguous();
  }

  std::optional<at::Tensor> mask() const {
    const at::Tensor& mask = kernel.inputs[3];
    if (!mask.defined()) return std::nullopt;
    const at::Tensor& query = kernel.inputs[0];
    const at::Tensor whole =
        mask.expand({query.size(0), query.size(1), query.size(2), kernel.inputs[1].size(2)})
            .slice(0, begin, end);
    return whole.stride(-1) == 1 ? whole : whole.contiguous();
  }

  void store_length_first(size_t i, const at::Tensor& x) const {
    kernel.outputs[i].slice(0, begin, end).copy_(x.transpose(1, 2));
  }

  const Kernel& kernel;
  int64_t begin;
  int64_t end;
  bool is_causal;
  double scale;
};

void attention(const Kernel& kernel) {
  kernel.call.parallel_for(kernel.inputs[0].size(0), 1, [&](int64_t begin, int64_t end) {
    const Samples part(kernel, begin, end);
    const auto [output, log_sum_exp] = at::cpu::_scaled_dot_product_flash_attention_for_cpu(
        part.input(0), part.input(1), part.input(2), 0, part.is_causal, part.mask(), part.scale);
    part.store_length_first(0, output);
    kernel.outputs[1].slice(0, begin, end).copy_(log_sum_exp);
  });
}

void attention_backward(const Kernel& kernel) {
  kernel.call.parallel_for(kernel.inputs[0].size(0), 1, [&](int64_t begin, int64_t end) {
    const Samples part(kernel, begin, end);
    const auto [query, key, value] = at::cpu::_scaled_dot_product_flash_attention_for_cpu_backward(
        part.input(4), part.input(0), part.input(1), part.input(2), part.input(5), part.input(6), 0,
        part.is_causal, part.mask(), part.scale);
    part.store_length_first(0, query);
    part.store_length_first(1, key);
    part.store_length_first(2, value);
  });
}

INSTEP_CPU_HANDLER("attention", attention);
INSTEP_CPU_HANDLER("attention_backward", attention_backward);

}  // namespace
}  // namespace instep::cpu
