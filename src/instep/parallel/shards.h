#pragma once

// Between a parameter and its equal parts on the data axis.

#include "instep/collective/collective.h"

namespace instep::parallel {

// A tensor is padded with zeros along `dim`, from `length` to a multiple of the group's size.
struct Cut {
  int64_t dim = 0;
  int64_t length = 0;
};

// The parameters that travel in one collective.
struct Bundle {
  // Replicas compare it, so blocks of equal shapes are never taken for each other.
  std::string name;
  collective::Group group;
  std::vector<Cut> cuts;

  // The whole tensors, contiguous. XLA cannot start this before it has computed `after`, which may
  // be undefined.
  collective::Tensors gather(const collective::Tensors& shards, const at::Tensor& after) const;

  // This replica's parts of the means of whole gradients. An undefined one counts as zeros like its
  // shard's whole, and stays undefined only if it is on every replica.
  collective::Tensors scatter(const collective::Tensors& grads,
                              const collective::Tensors& shards) const;
};

}  // namespace instep::parallel
