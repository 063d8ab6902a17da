#include "instep/parallel/gradient_reducer.h"

#include <map>

#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>

#include "instep/collective/run.h"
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

GradientReducer::GradientReducer(const Tensors& parameters, collective::Group group)
    : group_(std::move(group)), serial_(collective::Replica::current().next_serial()) {
  for (const at::Tensor& parameter : parameters)
    parameters_.emplace_back(parameter.getIntrusivePtr());
}

void GradientReducer::note_gradient() {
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
  if (!has_local_gradients_) return;
  TORCH_CHECK(gradient_versions() == paused_versions_,
              "The gradients were changed, perhaps clipped, before they had been averaged over the "
              "replicas. Run the last backward pass outside no_sync.");
  average();
}

void GradientReducer::average() {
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
}

}  // namespace instep::parallel
