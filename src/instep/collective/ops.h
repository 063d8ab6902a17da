#pragma once

// The public collectives. Each takes a list of tensors, moves them together and returns new ones.
// Each is differentiable any number of times, by its true transpose: the gradient is that of the
// sum of all the replicas' losses. Ranks are places in the group.

#include <utility>

#include "instep/collective/collective.h"

namespace instep::collective {

Tensors all_reduce(const Tensors& inputs, Reduce op, const Group& group);
Tensors all_gather(const Tensors& inputs, int64_t dim, const Group& group);
Tensors reduce_scatter(const Tensors& inputs, int64_t dim, Reduce op, const Group& group);
Tensors all_to_all(const Tensors& inputs, int64_t split_dim, int64_t concat_dim,
                   const Group& group);
Tensors broadcast(const Tensors& inputs, int64_t source, const Group& group);
// Each pair is a source and a target. A rank that is no target gets zeros.
Tensors permute(const Tensors& inputs, const std::vector<std::pair<int64_t, int64_t>>& pairs,
                const Group& group);

}  // namespace instep::collective
