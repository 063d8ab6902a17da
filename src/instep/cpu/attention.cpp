#include <array>
#include <limits>
#include <optional>

#include <ATen/core/Tensor.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward_cpu_dispatch.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_cpu_dispatch.h>
#include <ATen/ops/full.h>

#include "instep/base/processor.h"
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
        query(kernel.inputs[0]),
        key(kernel.inputs[1]),
        value(kernel.inputs[2]),
        seeds(kernel.inputs[5]),
        is_causal(kernel.call.attribute<int64_t>("is_causal") != 0),
        is_pytorchs(kernel.call.attribute<int64_t>("is_pytorchs") != 0),
        scale(kernel.inputs[4].item<double>()) {
    const at::Tensor& given = kernel.inputs[3];
    if (!given.defined()) return;
    mask = given;
    while (mask.dim() < 4) mask = mask.unsqueeze(0);
    for (const int64_t dim : {0, 1, 2}) {
      if (mask.stride(dim) == 0) mask = mask.narrow(dim, 0, 1);
    }
    mask = with_contiguous_rows(mask.expand({-1, -1, -1, key.size(2)}));
  }

  // The backward pass gets the output's gradient, the output and log_sum_exp.
  const at::Tensor& saved(size_t i) const { return kernel.inputs[7 + i]; }
  const at::Tensor& output(size_t i) const { return kernel.outputs[i]; }

  bool is_tuned() const {
    if (!is_pytorchs) return true;
    // libtorch's skips nothing that a mask hides.
    return suits_tuned_kernels(query) &&
           (query.scalar_type() == at::kFloat || leads_in_layers(format_of(query)));
  }

  const Kernel& kernel;
  const at::Tensor& query;
  const at::Tensor& key;
  const at::Tensor& value;
  const at::Tensor& seeds;
  // Its size is one where it is shared, but for the keys.
  at::Tensor mask;
  bool is_causal;
  bool is_pytorchs;
  double scale;
};

// Calls `action` with a function that takes some samples of a tensor, and with their mask.
template <class Action>
void for_some_samples(const Attention& a, Action action) {
  at::Tensor mask = a.mask;
  if (mask.defined() && mask.scalar_type() == at::kBool) {
    mask = at::full(mask.sizes(), -std::numeric_limits<double>::infinity(), a.query.options())
               .masked_fill_(mask, 0);
  }
  a.kernel.call.parallel_for(a.query.size(0), 1, [&](int64_t begin, int64_t end) {
    const auto part = [&](const at::Tensor& x) { return x.slice(0, begin, end); };
    const std::array pairs{a.query.size(0), a.query.size(1), a.query.size(2), a.key.size(2)};
    action(part, mask.defined() ? std::optional(part(mask.expand(pairs))) : std::nullopt);
  });
}

void attend_with_libtorch(const Attention& a) {
  for_some_samples(a, [&](const auto& part, const std::optional<at::Tensor>& mask) {
    const auto input = [&](const at::Tensor& x) { return with_contiguous_rows(part(x)); };
    const auto [output, log_sum_exp] = at::cpu::_scaled_dot_product_flash_attention_for_cpu(
        input(a.query), input(a.key), input(a.value), 0, a.is_causal, mask, a.scale);
    part(a.output(0)).copy_(output);
    part(a.output(1)).copy_(log_sum_exp);
  });
}

void differentiate_with_libtorch(const Attention& a) {
  // Heads that are to stay apart each get a copy of their key and value.
  const int64_t copies = a.output(1).size(1) / a.key.size(1);
  for_some_samples(a, [&](const auto& part, const std::optional<at::Tensor>& mask) {
    const auto input = [&](const at::Tensor& x) { return with_contiguous_rows(part(x)); };
    const auto shared = [&](const at::Tensor& x) {
      return copies > 1 ? part(x).repeat_interleave(copies, 1) : input(x);
    };
    const auto [query, key, value] = at::cpu::_scaled_dot_product_flash_attention_for_cpu_backward(
        input(a.saved(0)), input(a.query), shared(a.key), shared(a.value), input(a.saved(1)),
        input(a.saved(2)), 0, a.is_causal, mask, a.scale);
    part(a.output(0)).copy_(query);
    part(a.output(1)).copy_(key);
    part(a.output(2)).copy_(value);
  });
}

// A tensor's matrix for each query head. Several may share one of a key or a value.
class PerHead {
 public:
  PerHead(const Attention& a, const at::Tensor& x) : x_(x), heads_(a.query.size(1)), matrices_(x) {}

  // `index` counts the heads of all samples.
  tuned::Matrix operator[](int64_t index) const {
    const int64_t head = index % heads_ * x_.size(1) / heads_;
    return matrices_.at(index / heads_ * x_.stride(0) + head * x_.stride(1));
  }

 private:
  const at::Tensor& x_;
  int64_t heads_;
  Matrices matrices_;
};

// Each distinct row of the mask is looked over once, for all the heads that share it.
class Masks {
 public:
  explicit Masks(const Attention& a)
      : mask_(a.mask),
        heads_(a.query.size(1)),
        chunks_(tuned::divide_up(a.key.size(2), tuned::kKeysInAChunk)) {
    if (!mask_.defined()) return;
    const int64_t keys = mask_.size(3);
    const int64_t rows = mask_.size(2);
    sights_.resize(mask_.numel() / keys * chunks_);
    a.kernel.call.parallel_for(
        mask_.numel() / keys, kElementsForAThread / keys + 1, [&](int64_t begin, int64_t end) {
          for (int64_t matrix = begin / rows; matrix * rows < end; ++matrix) {
            const tuned::Mask own = at(matrix / mask_.size(1), matrix % mask_.size(1));
            for (int64_t i = std::max(begin, matrix * rows); i < std::min(end, (matrix + 1) * rows);
                 ++i)
              tuned::kernels().survey(own.row(i % rows), keys, !a.is_causal, &sights_[i * chunks_]);
          }
        });
  }

  tuned::Mask operator[](int64_t index) const {
    if (!mask_.defined()) return {};
    return at(index / heads_ % mask_.size(0), index % heads_ % mask_.size(1));
  }

 private:
  tuned::Mask at(int64_t sample, int64_t head) const {
    const int64_t offset = sample * mask_.stride(0) + head * mask_.stride(1);
    return {.first = mask_.scalar_type() == at::kBool
                         ? tuned::MaskRow{.is_seen = mask_.const_data_ptr<bool>() + offset}
                         : tuned::MaskRow{.addends = elements_of(mask_) + offset},
            .stride = mask_.size(2) > 1 ? mask_.stride(2) : 0,
            .sights = &sights_[(sample * mask_.size(1) + head) * mask_.size(2) * chunks_]};
  }

  const at::Tensor& mask_;
  int64_t heads_;
  int64_t chunks_;
  std::vector<tuned::Sight> sights_;
};

// The heads of all samples, as the kernels take them.
class Heads {
 public:
  Heads(const Attention& a, const at::Tensor& output, float* log_sum_exp)
      : a_(a),
        query_(a, a.query),
        key_(a, a.key),
        value_(a, a.value),
        output_(a, output),
        masks_(a) {
    const int64_t count = a.query.size(1);
    for (int64_t i = 0; i < a.query.size(0) * count; ++i) {
      all.push_back({query_[i], output_[i], log_sum_exp + i * a.query.size(2), masks_[i]});
      if (a.seeds.defined()) all.back().seed = a.seeds.accessor<int64_t, 2>()[i / count][i % count];
    }
  }

  // Those from `begin` to `end`, which share a key.
  tuned::Attention group(int64_t begin, int64_t end) const {
    return {.key = key_[begin],
            .value = value_[begin],
            .heads = std::span(all).first(end).subspan(begin),
            .scale = static_cast<float>(a_.scale),
            .is_causal = a_.is_causal,
            .dropout = a_.seeds.defined() ? *floats(a_.kernel.inputs[6]) : 0,
            .renormalizes = !a_.is_pytorchs};
  }

  // How many are worth waking a thread for.
  int64_t grain() const {
    return kMultiplicationsForAThread / (2 * a_.query.size(2) * a_.key.size(2) * a_.key.size(3)) +
           1;
  }

  std::vector<tuned::Head> all;

 private:
  const Attention& a_;
  PerHead query_;
  PerHead key_;
  PerHead value_;
  PerHead output_;
  Masks masks_;
};

void attend_tuned(const Attention& a) {
  const Heads heads(a, a.output(0), floats(a.output(1)));
  const int64_t group = a.query.size(1) / a.key.size(1);
  a.kernel.call.parallel_for(std::ssize(heads.all), heads.grain(), [&](int64_t begin, int64_t end) {
    for (int64_t next = 0; begin < end; begin = next) {
      next = std::min((begin / group + 1) * group, end);
      tuned::kernels().attend(heads.group(begin, next));
    }
  });
}

void differentiate_tuned(const Attention& a) {
  const at::Tensor log_sum_exp = a.saved(2).contiguous();
  Heads heads(a, a.saved(1), floats(log_sum_exp));
  const PerHead grads(a, a.saved(0));
  const std::array results{PerHead(a, a.output(0)), PerHead(a, a.output(1)),
                           PerHead(a, a.output(2))};
  for (int64_t i = 0; tuned::Head& head : heads.all) {
    head.output_grad = grads[i];
    head.query_grad = results[0][i];
    if (a.kernel.outputs.size() > 3)
      head.mask_grad = floats(a.output(3)) + i * a.query.size(2) * a.key.size(2);
    ++i;
  }
  // The heads that share a key's gradient go to one thread.
  const int64_t group = a.query.size(1) / a.output(1).size(1);
  a.kernel.call.parallel_for(std::ssize(heads.all) / group, heads.grain() / group,
                             [&](int64_t begin, int64_t end) {
                               for (int64_t i = begin * group; i < end * group; i += group) {
                                 tuned::Attention part = heads.group(i, i + group);
                                 part.key_grad = results[1][i];
                                 part.value_grad = results[2][i];
                                 tuned::kernels().attend_backward(part);
                               }
                             });
}

void attention(const Kernel& kernel) {
  const Attention a(kernel);
  a.is_tuned() ? attend_tuned(a) : attend_with_libtorch(a);
}

void attention_backward(const Kernel& kernel) {
  const Attention a(kernel);
  a.is_tuned() ? differentiate_tuned(a) : differentiate_with_libtorch(a);
}

INSTEP_CPU_HANDLER("attention", attention);
INSTEP_CPU_HANDLER("attention_backward", attention_backward);

}  // namespace
}  // namespace instep::cpu
