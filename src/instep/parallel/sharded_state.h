#pragma once

// A model whose parameters are shards on the data axis (ZeRO, arXiv:1910.02054). A module's forward
// pass sees whole tensors, whose gradients flow back to the shards through a reduce-scatter.

#include <atomic>
#include <memory>
#include <optional>

#include "instep/parallel/shards.h"

namespace instep::parallel {

class ShardedState;
struct Visit;

// What autograd keeps for the backward pass. Of a gathered parameter it keeps only how to view it.
class SavedTensor {
 public:
  at::Tensor unpack() const;
  // Whether it will be gathered again, and holds no memory until then.
  bool is_parameter() const { return visit_ != nullptr; }

 private:
  friend class ShardedState;

  at::Tensor tensor_;
  int64_t version_ = 0;

  std::shared_ptr<Visit> visit_;
  size_t index_ = 0;
  at::ScalarType dtype_ = at::kFloat;
  std::vector<int64_t> sizes_;
  std::vector<int64_t> strides_;
  int64_t offset_ = 0;
};

class ShardedState : public std::enable_shared_from_this<ShardedState> {
 public:
  using Tensors = collective::Tensors;
  // Indices into the cuts, of which there is one for each parameter.
  using Places = std::vector<int64_t>;

  // With `keeps_whole` it holds a whole copy of each parameter (ZeRO-1); without, none (FSDP).
  ShardedState(const std::vector<Cut>& cuts, collective::Group group, bool keeps_whole);

  // Bracket a module's forward pass, and nest. `enter` returns the whole parameters.
  Tensors enter(const std::string& name, const Places& places, const Tensors& shards,
                const at::Tensor& input);
  void leave(const Tensors& outputs);
  SavedTensor pack(const at::Tensor& tensor) const;

  // Gathers the whole copies whose shards have been written to. It takes every shard.
  void refresh(const Tensors& shards);
  // Spares that for a shard that was cut from `whole`.
  void keep_whole(int64_t place, const at::Tensor& shard, const at::Tensor& whole);

  // While it is paused, ZeRO-1 sums whole gradients on each replica. FSDP has no room for them, and
  // goes on reducing. Returns the previous setting.
  bool pause(bool paused) { return is_paused_.exchange(paused); }
  bool is_paused() const { return is_paused_; }
  bool has_local_gradients() const;
  // Reduces those sums, if no later backward pass has. It takes every shard, and has a result,
  // maybe undefined, for each.
  Tensors take_deferred(const Tensors& shards);

  // How these parameters travel, for an owner that keeps the whole ones itself.
  Bundle bundle(const std::string& name, const Places& places) const;

  // The derivative of `enter`.
  Tensors reduce(const std::string& name, const Places& places, const Tensors& shards,
                 Tensors grads);

 private:
  friend class SavedTensor;

  // A whole gradient that has not been reduced.
  struct Deferred {
    at::Tensor sum;
    // The shard's `grad`, which stands for the sum: `zero_grad` on it drops both.
    at::Tensor proxy;
    int64_t proxy_version = 0;
  };

  struct Parameter {
    Cut cut;
    at::Tensor whole;
    // When the shard from which `whole` was gathered had been written. Writes through `.data`
    // change this too, but not the version.
    uint64_t source = 0;
    // Set even if this replica did not use the parameter, since another may have.
    std::optional<Deferred> deferred;
  };

  void refresh(const Places& places, const Tensors& shards);
  at::Tensor plus_deferred(int64_t place, const at::Tensor& shard, const at::Tensor& grad);
  void note_gradient(const at::Tensor& grad);
  const Tensors& gather_again(const std::shared_ptr<Visit>& visit);

  std::vector<Parameter> parameters_;
  collective::Group group_;
  bool keeps_whole_;
  std::atomic<bool> is_paused_ = false;
  // The forward passes that are running, outermost first.
  std::vector<std::shared_ptr<Visit>> visits_;
  // How far the backward pass has come, which its next gather waits for.
  at::Tensor latest_gradient_;
};

}  // namespace instep::parallel
