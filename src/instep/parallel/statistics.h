#pragma once

// Quantities of the whole batch, of which each replica holds a part.

#include "instep/collective/collective.h"

namespace instep::parallel {

// The sum of the replicas' totals over the sum of their counts. As a loss under data parallelism,
// it gives the gradient of the whole batch's mean.
at::Tensor global_mean(const at::Tensor& total, const at::Tensor& count,
                       const collective::Group& group);

struct BatchNormState {
  // Each may be undefined.
  at::Tensor weight;
  at::Tensor bias;
  at::Tensor running_mean;
  at::Tensor running_variance;
};

// Batch norm in training, with the statistics of all the replicas' samples. Their numbers may
// differ.
at::Tensor batch_norm(const at::Tensor& x, const BatchNormState& state, double momentum,
                      double epsilon, const collective::Group& group);

// Averages those buffers that a forward pass has updated with means over its batch, as a moving
// average is. That gives them one device's values. Returns those that come too late for it,
// because the new value has already been applied to a batch.
collective::Tensors average_statistics(const collective::Tensors& buffers,
                                       const collective::Group& group);

}  // namespace instep::parallel
