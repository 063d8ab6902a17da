#pragma once

// Activations of which each member of a tensor group holds a part. To PyTorch they are ordinary
// tensors of the whole shape, so views, writes and autograd need no help.

#include <optional>

#include "instep/collective/collective.h"
#include "instep/device/storage.h"

namespace instep::parallel {

// How a tensor is divided: of every `period` indices along `dim`, each rank in turn holds `run`.
// Where the runs overshoot the period, the rest is padding, which may hold anything.
struct Place {
  int64_t dim = 0;
  int64_t run = 0;
  int64_t period = 0;

  bool operator==(const Place&) const = default;
};

// The same for a storage, in elements.
struct Stripes {
  int64_t run = 0;
  int64_t period = 0;

  // Nothing if they do not divide this view along one of its dimensions.
  std::optional<Place> place_in(const at::Tensor& view) const;
};

// A sequence is divided first. Each part of it may in turn be split over a tensor group.
enum class Axis : uint8_t { kTensor, kContext };

class Split final : public device::Part {
 public:
  // `local` is contiguous, covers its storage, and is not used again. The group is resolved.
  Split(const at::Tensor& local, Place place, collective::Group group, Axis axis = Axis::kTensor);

  // Null if the tensor is not split.
  static std::shared_ptr<const Split> of(const at::Tensor& tensor);

  const collective::Group& group() const { return group_; }
  Axis axis() const { return axis_; }
  at::Tensor local() const;
  std::optional<Place> place_in(const at::Tensor& view) const;
  // This rank's part of a view that has that place, as an alias.
  at::Tensor local_view(const at::Tensor& view, Place place) const;
  // The whole content, with zeros for the other ranks' parts. Nothing is sent.
  at::Tensor among_zeros() const;

  at::Tensor joined() const override;
  bool run(const c10::OperatorHandle& op, torch::jit::Stack& stack) const override;
  void divide_like(const at::Tensor& view, const at::Tensor& unwritten) const override;

 private:
  c10::Storage storage_;
  c10::ScalarType dtype_;
  hlo::Shape shape_;
  Place place_;
  Stripes stripes_;
  collective::Group group_;
  Axis axis_;
};

// The tensor whose parts are the ranks' `local`, which it takes over. Nothing is sent. `like`, if
// it has as many dimensions, says where in memory a dimension lies of which a rank holds one index.
at::Tensor shown_whole(const at::Tensor& local, Place place, const collective::Group& group,
                       const at::Tensor& like = {}, Axis axis = Axis::kTensor);

// This rank's part, perhaps as an alias. It joins a tensor that is split in another way.
at::Tensor own_part(const at::Tensor& given, Place place, const collective::Group& group);

// Joins them along the tensor axis, but for those that are split along their last dimension, as
// logits are.
void join_outputs(const std::vector<at::Tensor>& outputs);

// The totals of what each rank has made from its part.
collective::Tensors reduced_parts(const collective::Tensors& partial, collective::Reduce reduce,
                                  const collective::Group& group);

// Whether an op that writes to a whole tensor may leave it split.
bool may_be_divided(const at::Tensor& written);

// Makes a whole tensor a split one, if its storage can be divided so. It returns whether it has.
bool divide(const at::Tensor& x, Place place, const collective::Group& group,
            Axis axis = Axis::kTensor);

// A plain tensor of what this replica holds of the storage.
at::Tensor held_part(const at::Tensor& x);

}  // namespace instep::parallel
