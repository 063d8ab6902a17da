// Batch norm takes its statistics over each channel, and group norm over a few of one sample's.

#include <cmath>

#include <ATen/ops/empty_like.h>

#include "instep/cpu/channels.h"

namespace instep::cpu {
namespace {

at::Tensor laid_out_like(const at::Tensor& x, const at::Tensor& like) {
  for (int64_t dim = 0; dim < x.dim(); ++dim) {
    if (x.size(dim) > 1 && x.stride(dim) != like.stride(dim)) return at::empty_like(like).copy_(x);
  }
  return x;
}

// The channels of a group share their statistics. For group norm, each sample has channels of its
// own, which repeat the weights.
struct Groups {
  static Groups of_batch(const Kernel& kernel) { return {{kernel.call, kernel.outputs[0]}, 1}; }
  static Groups of_samples(const Kernel& kernel, const at::Tensor& means) {
    const at::Tensor& y = kernel.outputs[0];
    const int64_t channels = y.size(0) * y.size(1);
    return {{kernel.call.threads(), 1, channels, y.numel() / channels}, channels / means.numel()};
  }

  // For each channel of a part, the mean over its group of what `sum` gives for each.
  template <class Sum>
  std::vector<double> means(const Channels& part, Sum sum) const {
    std::vector<double> each(part.count());
    for (int64_t first = 0; first < part.count(); first += size) {
      double total = 0;
      for (int64_t i = first; i < first + size; ++i) total += sum(i);
      std::fill_n(&each[first], size, total / part.samples() / static_cast<double>(size));
    }
    return each;
  }

  Channels channels;
  int64_t size;
};

// The outputs are the result, and each group's mean, its variance if there are four, and its
// reciprocal standard deviation.
void normalize_groups(const Kernel& kernel, const Groups& groups) {
  const at::Tensor& y = kernel.outputs[0];
  const at::Tensor input = laid_out_like(kernel.inputs[0], y);
  const Elements x = elements_of(input);
  const int64_t width = y.size(1);
  const at::Tensor weight = or_filled(kernel.inputs[1], width, 1);
  const at::Tensor bias = or_filled(kernel.inputs[2], width, 0);
  const auto epsilon = kernel.call.attribute<double>("epsilon");
  groups.channels.for_each_part(groups.size, [&](const Channels& part) {
    const auto sums = part.sums({x}, {x});
    const auto means = groups.means(part, [&](int64_t i) { return sums[i].plain; });
    const std::vector<float> centers(means.begin(), means.end());
    const Channels::Centered centered{x, centers.data()};
    const auto squares = part.sums(centered, centered);
    const auto variances = groups.means(part, [&](int64_t i) { return squares[i].products; });
    std::vector<float> factors(part.count());
    std::vector<float> addends(part.count());
    for (int64_t i = 0; i < part.count(); ++i) {
      const int64_t channel = part.first() + i;
      const int64_t group = channel / groups.size;
      const double scale = 1 / std::sqrt(variances[i] + epsilon);
      floats(kernel.outputs[1])[group] = centers[i];
      floats(kernel.outputs[2])[group] = static_cast<float>(variances[i]);
      floats(kernel.outputs.back())[group] = static_cast<float>(scale);
      factors[i] = static_cast<float>(scale * floats(weight)[channel % width]);
      addends[i] = floats(bias)[channel % width];
    }
    part.blend({centered, factors.data(), x, nullptr, addends.data()}, elements_of(y));
  });
}

// The weight's and the bias's gradients have a number for each channel.
void differentiate_groups(const Kernel& kernel, const Groups& groups) {
  const at::Tensor& x_grad = kernel.outputs[0];
  const at::Tensor grad = laid_out_like(kernel.inputs[0], x_grad);
  const at::Tensor x = laid_out_like(kernel.inputs[1], x_grad);
  const int64_t width = x.size(1);
  const at::Tensor weight = or_filled(kernel.inputs[2], width, 1);
  const at::Tensor means = kernel.inputs[3].contiguous();
  const at::Tensor scales = kernel.inputs[4].contiguous();
  groups.channels.for_each_part(groups.size, [&](const Channels& part) {
    const auto weight_of = [&](int64_t i) { return floats(weight)[(part.first() + i) % width]; };
    const auto group_of = [&](int64_t i) { return (part.first() + i) / groups.size; };
    std::vector<float> centers(part.count());
    for (int64_t i = 0; i < part.count(); ++i) centers[i] = floats(means)[group_of(i)];
    const Channels::Centered centered{elements_of(x), centers.data()};
    const auto sums = part.sums({elements_of(grad)}, centered);
    const auto level = groups.means(part, [&](int64_t i) { return sums[i].plain * weight_of(i); });
    const auto slope =
        groups.means(part, [&](int64_t i) { return sums[i].products * weight_of(i); });
    std::vector<float> x_factors(part.count());
    std::vector<float> grad_factors(part.count());
    std::vector<float> addends(part.count());
    for (int64_t i = 0; i < part.count(); ++i) {
      const double scale = floats(scales)[group_of(i)];
      floats(kernel.outputs[1])[part.first() + i] = static_cast<float>(sums[i].products * scale);
      floats(kernel.outputs[2])[part.first() + i] = static_cast<float>(sums[i].plain);
      x_factors[i] = static_cast<float>(-scale * scale * scale * slope[i]);
      grad_factors[i] = static_cast<float>(scale * weight_of(i));
      addends[i] = static_cast<float>(-scale * level[i]);
    }
    part.blend({centered, x_factors.data(), elements_of(grad), grad_factors.data(), addends.data()},
               elements_of(x_grad));
  });
}

void batch_norm(const Kernel& kernel) { normalize_groups(kernel, Groups::of_batch(kernel)); }

void batch_norm_backward(const Kernel& kernel) {
  differentiate_groups(kernel, Groups::of_batch(kernel));
}

void group_norm(const Kernel& kernel) {
  normalize_groups(kernel, Groups::of_samples(kernel, kernel.outputs[1]));
}

void group_norm_backward(const Kernel& kernel) {
  differentiate_groups(kernel, Groups::of_samples(kernel, kernel.inputs[3]));
}

INSTEP_CPU_HANDLER("batch_norm", batch_norm);
INSTEP_CPU_HANDLER("batch_norm_backward", batch_norm_backward);
INSTEP_CPU_HANDLER("group_norm", group_norm);
INSTEP_CPU_HANDLER("group_norm_backward", group_norm_backward);

}  // namespace
}  // namespace instep::cpu
