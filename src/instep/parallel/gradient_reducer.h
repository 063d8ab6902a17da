#pragma once

#include <memory>
#include <mutex>

#include "instep/collective/collective.h"

namespace instep::parallel {

// Averages a model's gradients over a group as each backward pass ends, in one collective of the
// step.
class GradientReducer : public std::enable_shared_from_this<GradientReducer> {
 public:
  // `is_on_all` says that every replica makes it here, which a copy of a model need not be.
  GradientReducer(collective::Group group, bool is_on_all);

  // It does not keep the parameters alive. Frozen ones take part whenever they are thawed.
  void add(const collective::Tensors& parameters);
  void clear();

  // To be called from a backward pass, whenever one of the parameters has been given a gradient.
  void note_gradient();
  bool has_local_gradients() const { return has_local_gradients_; }
  // Makes the gradients equal now, if the last backward pass was paused, or if they were set by
  // hand. Raises if those of a paused pass have since been changed, as by clipping, which the
  // replicas would have done each in its own way.
  void reduce();
  // Says that the gradients are equal on all replicas, whatever was done to them.
  void note_changed_alike() const;

  // While it is paused, gradients accumulate on each replica. Returns the previous setting.
  bool pause(bool paused) { return is_paused_.exchange(paused); }
  bool is_paused() const { return is_paused_; }

 private:
  void reduce_when_backward_ends();
  static void end_backward(int pass);
  collective::Tensors trained_parameters() const;
  int64_t gradient_versions() const;
  void average();
  void take_first_replicas() const;
  void take_serial();

  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> parameters_;
  collective::Group group_;
  // Tells it from those of other models, which may have the same shapes.
  int serial_ = -1;
  std::atomic<bool> is_paused_ = false;
  std::atomic<bool> has_local_gradients_ = false;
  int64_t paused_versions_ = 0;
  // The backward pass whose end is awaited.
  std::atomic<int> awaited_pass_ = -1;
};

}  // namespace instep::parallel
