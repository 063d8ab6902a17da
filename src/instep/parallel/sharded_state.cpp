#include "instep/parallel/sharded_state.h"

#include <algorithm>
#include <numeric>

#include <ATen/ops/zeros_like.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/engine.h>

#include "instep/device/backward.h"
#include "instep/device/storage.h"
#include "instep/parallel/partial_gradients.h"

namespace instep::parallel {

using collective::Tensors;
using Places = ShardedState::Places;

// One forward pass of one module. It lives for as long as autograd needs one of its parameters.
struct Visit {
  std::shared_ptr<ShardedState> state;
  std::string name;
  Places places;
  Tensors shards;
  std::vector<int64_t> versions;
  // Empty between the forward pass and the backward pass.
  Tensors wholes;
};

namespace {

using device::is_in_backward;
using device::last_write;
using torch::autograd::AutogradContext;

void when_backward_ends(std::function<void()> callback) {
  torch::autograd::Engine::get_default_engine().queue_callback(std::move(callback));
}

void check_unchanged(const at::Tensor& tensor, int64_t version) {
  TORCH_CHECK(tensor._version() == version,
              "one of the variables needed for gradient computation has been modified by an "
              "inplace operation: [",
              tensor.toString(), " ", tensor.sizes(), "] is at version ", tensor._version(),
              "; expected version ", version, " instead.");
}

// Whether `tensor` views `whole`, or the copy of it in another dtype that autocast makes.
bool shows(const at::Tensor& tensor, const at::Tensor& whole) {
  if (tensor.is_alias_of(whole)) return tensor.scalar_type() == whole.scalar_type();
  if (tensor.scalar_type() == whole.scalar_type() || !whole.requires_grad()) return false;
  const at::TensorBase& base = tensor.is_view() ? tensor._base() : tensor;
  const auto& maker = base.grad_fn();
  return maker && maker->num_outputs() == 1 &&
         maker->next_edge(0) == torch::autograd::impl::gradient_edge(whole) &&
         maker->name() == "ToCopyBackward0" && base.is_contiguous();
}

struct Trained : torch::CustomClassHolder {
  Visit visit;
};

// Makes whole tensors functions of their shards.
struct Attach : torch::autograd::Function<Attach> {
  static Tensors forward(AutogradContext* context, at::TensorList /*shards*/,
                         const c10::intrusive_ptr<Trained>& trained) {
    context->set_materialize_grads(false);
    context->saved_data["trained"] = c10::IValue::make_capsule(trained);
    return std::exchange(trained->visit.wholes, {});
  }

  static Tensors backward(AutogradContext* context, Tensors grads) {
    const Visit& visit =
        static_cast<const Trained&>(*context->saved_data["trained"].toCapsule()).visit;
    TORCH_CHECK_NOT_IMPLEMENTED(
        !c10::GradMode::is_enabled(),
        "The gradients of sharded parameters cannot be differentiated again. Drop "
        "create_graph=True, or parallelize without shard=.");
    Tensors parts = visit.state->reduce(visit.name, visit.places, visit.shards, std::move(grads));
    parts.emplace_back();  // For `trained`.
    return parts;
  }
};

// Frozen parameters stay out, so that autograd computes no gradients for them.
void attach(Visit& visit) {
  const auto trained = c10::make_intrusive<Trained>();
  trained->visit = {.state = visit.state, .name = visit.name};
  for (size_t i = 0; i < visit.shards.size(); ++i) {
    if (!visit.shards[i].requires_grad()) continue;
    trained->visit.places.push_back(visit.places[i]);
    trained->visit.shards.push_back(visit.shards[i]);
    trained->visit.wholes.push_back(visit.wholes[i]);
  }
  if (trained->visit.shards.empty()) return;
  const Tensors attached = Attach::apply(at::TensorList(trained->visit.shards), trained);
  mark(attached[0], Side::kParameters);
  for (size_t i = 0, next = 0; i < visit.shards.size(); ++i) {
    if (visit.shards[i].requires_grad()) visit.wholes[i] = attached[next++];
  }
}

}  // namespace

at::Tensor SavedTensor::unpack() const {
  if (!visit_) {
    check_unchanged(tensor_, version_);
    return tensor_;
  }
  const c10::NoGradGuard no_grad;
  check_unchanged(visit_->shards[index_], visit_->versions[index_]);
  const at::Tensor whole = visit_->state->gather_again(visit_)[index_];
  return whole.to(dtype_).as_strided(sizes_, strides_, offset_);
}

ShardedState::ShardedState(const std::vector<Cut>& cuts, collective::Group group, bool keeps_whole)
    : group_(std::move(group)), keeps_whole_(keeps_whole) {
  for (const Cut& cut : cuts) parameters_.push_back({.cut = cut});
}

Bundle ShardedState::bundle(const std::string& name, const Places& places) const {
  Bundle bundle{.name = name, .group = group_};
  for (const int64_t place : places) bundle.cuts.push_back(parameters_.at(place).cut);
  return bundle;
}

Tensors ShardedState::enter(const std::string& name, const Places& places, const Tensors& shards,
                            const at::Tensor& input) {
  for (const at::Tensor& shard : shards) {
    TORCH_CHECK(shard.is_xla(), "The parameters of ", name, " are shards on ", shard.device(),
                ", and can be gathered only on instep.device(). For a plain model, load "
                "instep.full_state_dict(model) into one.");
  }
  // Gathered parameters are not leaves.
  if (c10::GradMode::is_enabled())
    device::end_previous_micro_batch(device::storage_of(shards.at(0)).device());
  const auto visit = std::make_shared<Visit>(
      Visit{.state = shared_from_this(), .name = name, .places = places, .shards = shards});
  for (const at::Tensor& shard : shards) visit->versions.push_back(shard._version());
  if (keeps_whole_) {
    refresh(places, shards);
    for (const int64_t place : places) visit->wholes.push_back(parameters_[place].whole.detach());
  } else {
    if (!is_in_backward()) latest_gradient_.reset();  // A backward pass that raised has left it.
    // A checkpoint's second forward pass has had its input since the first.
    const at::Tensor& after = latest_gradient_.defined() ? latest_gradient_ : input;
    visit->wholes = bundle(name, places).gather(shards, after);
  }
  if (c10::GradMode::is_enabled()) attach(*visit);
  return visits_.emplace_back(visit)->wholes;
}

void ShardedState::leave(const Tensors& outputs) {
  TORCH_INTERNAL_ASSERT(!visits_.empty());
  visits_.back()->wholes.clear();
  visits_.pop_back();
  if (keeps_whole_) return;
  for (const at::Tensor& output : outputs) {
    if (!output.grad_fn()) continue;
    output.register_hook(
        [self = shared_from_this()](const at::Tensor& grad) { self->note_gradient(grad); });
  }
}

void ShardedState::note_gradient(const at::Tensor& grad) {
  if (!grad.defined()) return;
  if (!latest_gradient_.defined())
    when_backward_ends([self = shared_from_this()] { self->latest_gradient_.reset(); });
  latest_gradient_ = grad;
}

SavedTensor ShardedState::pack(const at::Tensor& tensor) const {
  SavedTensor saved;
  for (const auto& visit : visits_) {
    for (size_t i = 0; tensor.is_xla() && i < visit->wholes.size(); ++i) {
      if (!shows(tensor, visit->wholes[i])) continue;
      saved.visit_ = visit;
      saved.index_ = i;
      saved.dtype_ = tensor.scalar_type();
      saved.sizes_ = tensor.sizes().vec();
      saved.strides_ = tensor.strides().vec();
      saved.offset_ = tensor.storage_offset();
      return saved;
    }
  }
  // Autograd leaves both to its hooks: breaking the cycle of an output with its node, and noticing
  // writes.
  saved.tensor_ = tensor.tensor_data();
  saved.version_ = tensor._version();
  return saved;
}

const Tensors& ShardedState::gather_again(const std::shared_ptr<Visit>& visit) {
  if (!visit->wholes.empty()) return visit->wholes;
  visit->wholes = bundle(visit->name + " for the backward pass", visit->places)
                      .gather(visit->shards, latest_gradient_);
  // They go with the last saved tensor, unless the graph is retained or part of it never runs.
  if (is_in_backward()) {
    when_backward_ends([weak = std::weak_ptr(visit)] {
      if (const auto alive = weak.lock()) alive->wholes.clear();
    });
  }
  return visit->wholes;
}

void ShardedState::refresh(const Tensors& shards) {
  Places places(shards.size());
  std::iota(places.begin(), places.end(), 0);
  if (keeps_whole_) refresh(places, shards);
}

void ShardedState::refresh(const Places& places, const Tensors& shards) {
  const c10::InferenceMode outlives_inference(false);
  const c10::NoGradGuard no_grad;
  Places stale;
  Tensors sent;
  for (size_t i = 0; i < places.size(); ++i) {
    const Parameter& parameter = parameters_.at(places[i]);
    if (parameter.whole.defined() && parameter.source == last_write(shards[i])) continue;
    stale.push_back(places[i]);
    sent.push_back(shards[i]);
  }
  if (stale.empty()) return;
  const Tensors wholes = bundle("the updated parameters", stale).gather(sent, {});
  for (size_t i = 0; i < stale.size(); ++i) {
    Parameter& parameter = parameters_[stale[i]];
    parameter.source = last_write(sent[i]);
    if (parameter.whole.defined() && parameter.whole.dtype() == wholes[i].dtype()) {
      parameter.whole.copy_(wholes[i]);  // So that the old buffer is donated.
    } else {
      parameter.whole = wholes[i];
    }
  }
}

void ShardedState::keep_whole(int64_t place, const at::Tensor& shard, const at::Tensor& whole) {
  if (!keeps_whole_) return;
  Parameter& parameter = parameters_.at(place);
  if (!whole.is_alias_of(parameter.whole)) parameter.whole.variable_data().copy_(whole);
  parameter.source = last_write(shard);
}

at::Tensor ShardedState::plus_deferred(int64_t place, const at::Tensor& shard,
                                       const at::Tensor& grad) {
  const Deferred deferred = std::exchange(parameters_[place].deferred, {}).value_or(Deferred{});
  if (!deferred.sum.defined() || !deferred.proxy.is_same(shard.grad())) return grad;
  TORCH_CHECK(deferred.proxy._version() == deferred.proxy_version,
              "A gradient was changed in place while no_sync still held part of it back from its "
              "shard. Run the last backward pass outside no_sync, or discard the gradients with "
              "zero_grad(set_to_none=True).");
  return grad.defined() ? deferred.sum.add(grad) : deferred.sum;
}

Tensors ShardedState::reduce(const std::string& name, const Places& places, const Tensors& shards,
                             Tensors grads) {
  for (size_t i = 0; i < places.size(); ++i)
    grads[i] = plus_deferred(places[i], shards[i], grads[i]);
  if (!keeps_whole_ || !is_paused_) return bundle(name, places).scatter(grads, shards);

  for (size_t i = 0; i < places.size(); ++i) {
    Deferred& deferred = parameters_[places[i]].deferred.emplace();
    if (!grads[i].defined()) continue;
    at::Tensor& proxy = shards[i].mutable_grad();
    if (!proxy.defined()) proxy = at::zeros_like(shards[i]);
    deferred = {.sum = grads[i], .proxy = proxy, .proxy_version = proxy._version()};
  }
  return Tensors(places.size());
}

bool ShardedState::has_local_gradients() const {
  return std::ranges::any_of(parameters_,
                             [](const Parameter& x) { return x.deferred.has_value(); });
}

Tensors ShardedState::take_deferred(const Tensors& shards) {
  Tensors results(shards.size());
  Places places;
  Tensors trained;
  Tensors sums;
  for (int64_t place = 0; place < std::ssize(shards); ++place) {
    if (!parameters_.at(place).deferred) continue;
    places.push_back(place);
    trained.push_back(shards[place]);
    sums.push_back(plus_deferred(place, shards[place], {}));
  }
  if (places.empty()) return results;
  const Tensors parts = bundle("the passes under no_sync", places).scatter(sums, trained);
  for (size_t i = 0; i < places.size(); ++i) results[places[i]] = parts[i];
  return results;
}

}  // namespace instep::parallel
