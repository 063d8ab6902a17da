#include <array>
#include <optional>

#include <ATen/core/Tensor.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward_cpu_dispatch.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_cpu_dispatch.h>

#include "instep/cpu/kernel.h"
#include "instep/cpu/tuned/kernels.h"

namespace instep::cpu {
namespace {

at::Tensor with_contiguous_rows(const at::Tensor& x) {
  return x.stride(-1) == 1 ? x : x.contiguous();
}

// Each tensor is [batch, heads, length, ...].
struct Attention {
  explicit Attention(const Kernel& kernel)
      : kernel(kernel),
        query(input(0)),
        key(input(1)),
        value(input(2)),
        is_causal(kernel.call.attribute<int64_t>("is_causal") != 0),
        scale(kernel.inputs[4].item<double>()) {
    const at::Tensor& given = kernel.inputs[3];
    if (!given.defined()) return;
    std::vector<int64_t> shape = given.sizes().vec();
    shape.back() = key.size(2);
    mask = with_contiguous_rows(given.expand(shape))
               .expand({query.size(0), query.size(1), query.size(2), key.size(2)});
  }

  at::Tensor input(size_t i) const { return with_contiguous_rows(kernel.inputs[i]); }
  const at::Tensor& output(size_t i) const { return kernel.outputs[i]; }

  const Kernel& kernel;
  at::Tensor query;
  at::Tensor key;
  at::Tensor value;
  std::optional<at::Tensor> mask;
  bool is_causal;
  double scale;
};

void attend_with_libtorch(const Attention& a) {
  a.kernel.call.parallel_for(a.query.size(0), 1, [&](int64_t begin, int64_t end) {
    const auto part = [&](const at::Tensor& x) { return x.slice(0, begin, end); };
    const auto [output, log_sum_exp] = at::cpu::_scaled_dot_product_flash_attention_for_cpu(
        part(a.query), part(a.key), part(a.value), 0, a.is_causal,
        a.mask ? std::optional(part(*a.mask)) : std::nullopt, a.scale);
    part(a.output(0)).copy_(output);
    part(a.output(1)).copy_(log_sum_exp);
  });
}

void differentiate_with_libtorch(const Attention& a) {
  const std::array saved{a.input(5), a.input(6), a.input(7)};
  a.kernel.call.parallel_for(a.query.size(0), 1, [&](int64_t begin, int64_t end) {
    const auto part = [&](const at::Tensor& x) { return x.slice(0, begin, end); };
    const auto& [grad, output, log_sum_exp] = saved;
    const auto [query, key, value] = at::cpu::_scaled_dot_product_flash_attention_for_cpu_backward(
        part(grad), part(a.query), part(a.key), part(a.value), part(output), part(log_sum_exp), 0,
        a.is_causal, a.mask ? std::optional(part(*a.mask)) : std::nullopt, a.scale);
    part(a.output(0)).copy_(query);
    part(a.output(1)).copy_(key);
    part(a.output(2)).copy_(value);
  });
}

// A tensor's matrix for each query head. Several may share one of a key or a value.
class PerHead {
 public:
  PerHead(const Attention& a, at::Tensor x)
      : x_(std::move(x)),
        heads_(a.query.size(1)),
        rows_(offsets_along(x_, 2)),
        columns_(tuned::offsets_of({x_.size(3), 1})) {}

  // `index` counts the heads of all samples.
  tuned::Target operator[](int64_t index) const {
    const int64_t head = index % heads_ * x_.size(1) / heads_;
    return {floats(x_) + index / heads_ * x_.stride(0) + head * x_.stride(1), rows_, columns_};
  }

 private:
  at::Tensor x_;
  int64_t heads_;
  tuned::Table rows_;
  tuned::Table columns_;
};

class Heads {
 public:
  explicit Heads(const Attention& a)
      : a_(a), query_(a, a.query), key_(a, a.key), value_(a, a.value) {
    if (a.mask) mask_.emplace(a, *a.mask);
  }

  tuned::Head operator[](int64_t i) const {
    return {query_[i],
            key_[i],
            value_[i],
            mask_ ? (*mask_)[i] : tuned::Target{},
            static_cast<float>(a_.scale),
            a_.is_causal};
  }

  int64_t count() const { return a_.query.size(0) * a_.query.size(1); }
  // How many are worth waking a thread for.
  int64_t grain() const {
    return kMultiplicationsForAThread / (2 * a_.query.size(2) * a_.key.size(2) * a_.key.size(3)) +
           1;
  }

 private:
  const Attention& a_;
  PerHead query_;
  PerHead key_;
  PerHead value_;
  std::optional<PerHead> mask_;
};

void attend_tuned(const Attention& a) {
  const Heads heads(a);
  const PerHead outputs(a, a.output(0));
  a.kernel.call.parallel_for(heads.count(), heads.grain(), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      tuned::kernels().attend(heads[i], outputs[i], floats(a.output(1)) + i * a.query.size(2));
    }
  });
}

void differentiate_tuned(const Attention& a) {
  const Heads heads(a);
  const PerHead grads(a, a.input(5));
  const at::Tensor log_sum_exp = a.kernel.inputs[7].contiguous();
  const std::array results{PerHead(a, a.output(0)), PerHead(a, a.output(1)),
                           PerHead(a, a.output(2))};
  // The heads that share a key go to one thread.
  const int64_t group = a.query.size(1) / a.key.size(1);
  a.kernel.call.parallel_for(
      heads.count() / group, heads.grain() / group, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin * group; i < end * group; ++i) {
          tuned::kernels().attend_backward(
              heads[i], floats(log_sum_exp) + i * a.query.size(2),
              {grads[i], results[0][i], results[1][i], results[2][i], i % group > 0});
        }
      });
}

void attention(const Kernel& kernel) {
  (suits_tuned_kernels(kernel.inputs[0]) ? attend_tuned : attend_with_libtorch)(Attention(kernel));
}

void attention_backward(const Kernel& kernel) {
  (suits_tuned_kernels(kernel.inputs[0]) ? differentiate_tuned
                                         : differentiate_with_libtorch)(Attention(kernel));
}

INSTEP_CPU_HANDLER("attention", attention);
INSTEP_CPU_HANDLER("attention_backward", attention_backward);

}  // namespace
}  // namespace instep::cpu
