#include "instep/parallel/shards.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include "instep/collective/run.h"
#include "instep/device/device.h"
#include "instep/parallel/activations/split.h"
#include "instep/parallel/usage.h"

namespace instep::parallel {

using collective::Kind;
using collective::Tensors;

namespace {

// One number that depends on `x`, of the same type on every replica.
at::Tensor sample_of(const at::Tensor& x, c10::Device device) {
  const auto options = at::dtype(at::kFloat).device(device);
  if (!x.defined() || x.numel() == 0 || !x.is_floating_point() || x.device() != device)
    return at::zeros({1}, options);
  return held_part(x).as_strided({1}, {1}).to(options);
}

// Where collectives overlap the arithmetic, a gather waits for what the one before it was given,
// and so travels while that one's block runs.
at::Tensor awaited_by_gather(const at::Tensor& after, c10::Device id) {
  at::Tensor sample = sample_of(after, id);
  device::Device& device = device::Device::at(id.index());
  if (!device.target().overlaps_collectives) return sample;
  static auto* latest =
      new std::array<std::pair<at::Tensor, int64_t>, device::Device::kMostDevices>;
  const int64_t step = device.executor().record().step_count();
  const auto [earlier, its_step] = std::exchange((*latest)[device.id().index()], {sample, step});
  return earlier.defined() && its_step == step ? earlier : sample;
}

// A collective cuts all its tensors along one dimension, so each has its own moved to the front.
at::Tensor padded_rows(const at::Tensor& whole, const Cut& cut, int64_t rows) {
  at::Tensor moved = whole.movedim(cut.dim, 0);
  if (rows == cut.length) return moved;
  std::vector<int64_t> padding(2 * moved.dim(), 0);
  padding.back() = rows - cut.length;
  return at::constant_pad_nd(moved, padding);
}

}  // namespace

Tensors Bundle::gather(const Tensors& shards, const at::Tensor& after) const {
  const c10::NoGradGuard no_grad;
  // A gather needs only shards, so XLA would be free to run them all first and hold the whole
  // model. An optimization barrier does not stop that on the CPU; a true operand does anywhere.
  Tensors sent{awaited_by_gather(after, shards[0].device())};
  for (size_t i = 0; i < shards.size(); ++i) sent.push_back(shards[i].movedim(cuts[i].dim, 0));
  const Tensors rows = collective::run(
      {.name = "the gathering of " + name, .kind = Kind::kAllGather, .group = group}, sent);
  Tensors wholes;
  for (size_t i = 0; i < shards.size(); ++i) {
    const at::Tensor whole = rows[i + 1].narrow(0, 0, cuts[i].length).movedim(0, cuts[i].dim);
    wholes.push_back(whole.clone(at::MemoryFormat::Contiguous));
  }
  return wholes;
}

Tensors Bundle::scatter(const Tensors& grads, const Tensors& shards) const {
  const c10::NoGradGuard no_grad;
  const int64_t replicas = std::ssize(group);
  Usage usage(grads);
  Tensors sent;
  for (size_t i = 0; i < grads.size(); ++i) {
    std::vector<int64_t> shape = shards[i].movedim(cuts[i].dim, 0).sizes().vec();
    shape[0] *= replicas;
    sent.push_back(grads[i].defined() ? padded_rows(grads[i], cuts[i], shape[0])
                                      : at::zeros(shape, shards[i].options()));
  }
  sent.push_back(usage.flags().repeat({replicas}).to(shards[0].device()));
  Tensors parts = collective::run({.name = "the reduction of the gradients of " + name,
                                   .kind = Kind::kReduceScatter,
                                   .op = collective::Reduce::kMean,
                                   .group = group},
                                  sent);
  usage.merge(parts.back());
  parts.pop_back();
  for (size_t i = 0; i < parts.size(); ++i) {
    parts[i] = usage.is_used(i) ? parts[i].movedim(0, cuts[i].dim).contiguous() : at::Tensor();
  }
  return parts;
}

}  // namespace instep::parallel
