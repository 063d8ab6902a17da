#pragma once

#include <memory>
#include <mutex>

#include "instep/collective/collective.h"

namespace instep::parallel {

// Averages a model's gradients over a group as each backward pass ends, in one collective of the
// step.
class GradientReducer : public std::enable_shared_from_this<GradientReducer> {
 public:
  // It does not keep the parameters alive. Frozen ones take part whenever they are thawed.
  GradientReducer(const collective::Tensors& parameters, collective::Group group);

  // To be called from a backward pass, whenever one of the parameters has been given a gradient.
  void note_gradient();
  bool has_local_gradients() const { return has_local_gradients_; }
  // Reduces now, if the last backward pass was paused. Raises if the gradients have since been
  // changed, as by clipping, which the replicas would have done each in its own way.
  void reduce();

  // While it is paused, gradients accumulate on each replica. Returns the previous setting.
  bool pause(bool paused) { return is_paused_.exchange(paused); }

 private:
  void reduce_when_backward_ends();
  static void end_backward(int pass);
  collective::Tensors trained_parameters() const;
  int64_t gradient_versions() const;
  void average();

  std::vector<c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>> parameters_;
  collective::Group group_;
  // Tells it from those of other models, which may have the same shapes.
  int serial_;
  std::atomic<bool> is_paused_ = false;
  std::atomic<bool> has_local_gradients_ = false;
  int64_t paused_versions_ = 0;
  // The backward pass whose end is awaited.
  std::atomic<int> awaited_pass_ = -1;
};

}  // namespace instep::parallel
