#include "instep/parallel/gradient_reducer.h"

#include <map>

#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include "instep/collective/ops.h"
#include "instep/collective/run.h"
#include "instep/device/descent.h"
#include "instep/parallel/usage.h"

namespace instep::parallel {

using collective::Tensors;

namespace {

// For each backward pass that is running, the reducers that wait for its end, by serial number.
struct Waiting {
  std::mutex mutex;
  std::map<int, std::map<int, std::weak_ptr<GradientReducer>>> by_pass;
};

Waiting& waiting() {
  static auto* reducers = new Waiting;
  return *reducers;
}

}  // namespace

GradientReducer::GradientReducer(collective::Group group, bool is_on_all)
    : group_(std::move(group)) {
  if (is_on_all) take_serial();
}

void GradientReducer::take_serial() {
  if (serial_ < 0) serial_ = collective::Replica::current().next_serial();
}

void GradientReducer::add(const Tensors& parameters) {
  for (const at::Tensor& parameter : parameters) {
    parameters_.emplace_back(parameter.getIntrusivePtr());
    if (parameter.is_xla()) device::storage_of(parameter).is_replicated = true;
  }
}

void GradientReducer::clear() {
  parameters_.clear();
  has_local_gradients_ = false;
}

void GradientReducer::note_gradient() {
  take_serial();
  has_local_gradients_ = true;
  reduce_when_backward_ends();
}

void GradientReducer::reduce_when_backward_ends() {
  const int pass = torch::autograd::get_current_graph_task_id();
  if (awaited_pass_.exchange(pass) == pass) return;
  const std::scoped_lock lock(waiting().mutex);
  auto& reducers = waiting().by_pass[pass];
  if (reducers.empty())
    torch::autograd::Engine::get_default_engine().queue_callback([pass] { end_backward(pass); });
  reducers[serial_] = weak_from_this();
}

// Replicas may reach their models in different orders, so reduce in the order of their making.
void GradientReducer::end_backward(int pass) {
  std::unique_lock lock(waiting().mutex);
  const auto reducers = waiting().by_pass.extract(pass);
  lock.unlock();
  const auto outer = torch::autograd::get_current_node();
  for (const auto& [serial, weak] : reducers.mapped()) {
    const std::shared_ptr<GradientReducer> reducer = weak.lock();
    if (!reducer) continue;
    if (!outer) {
      if (!reducer->is_paused_) reducer->average();
      reducer->paused_versions_ = reducer->is_paused_ ? reducer->gradient_versions() : 0;
      continue;
    }
    // A reentrant checkpoint ran this pass inside a node of another, whose end is the real one.
    outer->add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(
        [reducer](const Tensors& outputs, const Tensors& /*inputs*/) {
          reducer->reduce_when_backward_ends();
          return outputs;
        }));
  }
}

Tensors GradientReducer::trained_parameters() const {
  Tensors trained;
  for (const auto& weak : parameters_) {
    const at::Tensor parameter(weak.lock());
    if (parameter.defined() && parameter.requires_grad()) trained.push_back(parameter);
  }
  return trained;
}

int64_t GradientReducer::gradient_versions() const {
  int64_t total = 0;
  for (const at::Tensor& parameter : trained_parameters()) {
    if (parameter.grad().defined()) total += parameter.grad()._version();
  }
  return total;
}

void GradientReducer::reduce() {
  if (has_local_gradients_) {
    TORCH_CHECK(
        gradient_versions() == paused_versions_,
        "The gradients were changed, perhaps clipped, before they had been averaged over the "
        "replicas. Run the last backward pass outside no_sync.");
    return average();
  }
  // Clipping and the like keep the averages equal. Noise that is added to them must be drawn once.
  bool has_noise = false;
  for (const at::Tensor& parameter : trained_parameters()) {
    if (!parameter.grad().defined() || !parameter.is_xla() || parameter.numel() == 0) continue;
    const graph::Lineage lineage = device::lineage_of(parameter.grad());
    TORCH_CHECK(
        !(lineage.has_averaged_gradient && lineage.has_local_data && lineage.has_random_numbers),
        "An averaged gradient has been given both noise, which must be drawn once, and data that "
        "may be this replica's own, which must be averaged. Pass that data through "
        "instep.all_reduce(x, \"mean\") first.");
    if (lineage.has_local_data || !lineage.has_averaged_gradient) return average();
    has_noise |= lineage.has_random_numbers;
  }
  if (has_noise) take_first_replicas();
}

void GradientReducer::note_changed_alike() const {
  for (const at::Tensor& parameter : trained_parameters()) {
    if (!parameter.grad().defined() || !parameter.is_xla()) continue;
    device::set_lineage(parameter.grad(), {.has_local_data = false, .has_averaged_gradient = true});
  }
}

void GradientReducer::take_first_replicas() const {
  const c10::NoGradGuard no_grad;
  Tensors grads;
  for (const at::Tensor& parameter : trained_parameters()) {
    if (parameter.grad().defined()) grads.push_back(parameter.grad());
  }
  const Tensors firsts = collective::broadcast(grads, 0, group_);
  for (size_t i = 0; i < grads.size(); ++i) grads[i].copy_(firsts[i]);
  note_changed_alike();
}

void GradientReducer::average() {
  take_serial();
  has_local_gradients_ = false;
  const c10::NoGradGuard no_grad;
  const Tensors trained = trained_parameters();
  if (trained.empty()) return;

  Tensors sent;
  for (const at::Tensor& parameter : trained) sent.push_back(parameter.grad());
  Usage usage(sent);
  for (size_t i = 0; i < trained.size(); ++i) {
    if (!sent[i].defined()) sent[i] = at::zeros_like(trained[i]);
  }
  sent.push_back(usage.flags().to(trained[0].device()));
  const Tensors means =
      collective::run({.name = "the reduction of gradients of model " + std::to_string(serial_),
                       .kind = collective::Kind::kAllReduce,
                       .op = collective::Reduce::kMean,
                       .group = group_},
                      sent);
  for (size_t i = 0; i < trained.size(); ++i) sent[i].copy_(means[i]);

  usage.merge(means.back());
  for (size_t i = 0; i < trained.size(); ++i) {
    if (usage.is_used(i)) trained[i].mutable_grad() = sent[i];
  }
  note_changed_alike();
}

}  // namespace instep::parallel
