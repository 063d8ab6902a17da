#include "instep/parallel/statistics.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/full.h>
#include <c10/core/GradMode.h>

#include "instep/collective/ops.h"
#include "instep/collective/run.h"
#include "instep/device/descent.h"

namespace instep::parallel {

using collective::Reduce;
using collective::Tensors;

at::Tensor global_mean(const at::Tensor& total, const at::Tensor& count,
                       const collective::Group& group) {
  const Tensors sums =
      collective::all_reduce({total, count.detach().to(total.device())}, Reduce::kSum, group);
  return sums[0] / sums[1];
}

at::Tensor batch_norm(const at::Tensor& x, const BatchNormState& state, double momentum,
                      double epsilon, const collective::Group& group) {
  const at::Tensor wide = x.to(c10::promoteTypes(x.scalar_type(), at::kFloat));
  const hlo::Dims samples = hlo::other_dims(x.dim(), {1});
  hlo::Shape per_channel(x.dim(), 1);
  per_channel[1] = -1;

  // Two passes, because the mean of squares less the squared mean cancels badly.
  const at::Tensor own_count =
      at::full({}, hlo::element_count(hlo::pick(x.sizes(), samples)), x.options().dtype(at::kLong));
  const Tensors sums = collective::all_reduce({wide.sum(samples), own_count}, Reduce::kSum, group);
  const at::Tensor& count = sums[1];
  const at::Tensor mean = sums[0] / count;
  const at::Tensor centered = wide - mean.view(per_channel);
  const at::Tensor squares =
      collective::all_reduce({centered.square().sum(samples)}, Reduce::kSum, group)[0];

  if (state.running_mean.defined()) {
    const c10::NoGradGuard no_grad;
    state.running_mean.lerp_(mean.to(state.running_mean.scalar_type()), momentum);
    state.running_variance.lerp_((squares / (count - 1)).to(state.running_variance.scalar_type()),
                                 momentum);
  }
  at::Tensor scale = (squares / count + epsilon).rsqrt();
  if (state.weight.defined()) scale = scale * state.weight;
  at::Tensor y = centered * scale.view(per_channel);
  if (state.bias.defined()) y = y + state.bias.view(per_channel);
  return y.to(x.scalar_type());
}

Tensors average_statistics(const Tensors& buffers, const collective::Group& group) {
  const c10::NoGradGuard no_grad;
  Tensors statistics;
  Tensors applied;
  for (const at::Tensor& buffer : buffers) {
    if (!buffer.is_xla() || !buffer.is_floating_point()) continue;
    const graph::Lineage lineage = device::lineage_of(buffer);
    if (lineage.statistic != graph::Lineage::Statistic::kMean) continue;
    statistics.push_back(buffer);
    if (*lineage.was_applied) applied.push_back(buffer);
  }
  if (statistics.empty()) return {};
  const collective::Tensors means = collective::run({.name = "the averaging of buffers",
                                                     .kind = collective::Kind::kAllReduce,
                                                     .op = collective::Reduce::kMean,
                                                     .group = group},
                                                    statistics);
  for (size_t i = 0; i < statistics.size(); ++i) {
    // Autograd may still need the old values, and these stand for them.
    statistics[i].variable_data().copy_(means[i]);
    device::set_lineage(statistics[i], graph::kCommonLineage);
  }
  return applied;
}

}  // namespace instep::parallel
