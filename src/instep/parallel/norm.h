#pragma once

#include <utility>

#include "instep/collective/collective.h"

namespace instep::parallel {

// Some tensors, and the groups whose members hold the other pieces of them.
using Shards = std::pair<collective::Tensors, std::vector<collective::Group>>;

// The norm of all the whole tensors as one vector, of a positive order. Padding must be zero.
at::Tensor total_norm(const std::vector<Shards>& shards, double order);

}  // namespace instep::parallel
