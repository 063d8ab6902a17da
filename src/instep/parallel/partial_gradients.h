#pragma once

// Between a column-parallel layer and whatever joins its parts, each rank computes a part of the
// model. Whatever else enters there (a norm's weight that all heads share, an adapter, a gate) gets
// only that part of its gradient. This finds those entries in autograd's graph, and sums them.

#include <functional>

#include "instep/collective/collective.h"

namespace instep::parallel {

enum class Side : uint8_t {
  kOutside,
  kInside,
  // Inside, with nothing before it that needs a gradient.
  kInsideFrozen,
  // This rank's own, with no column-parallel layer before it: a shard, or what a mapping brought
  // in. Its gradient needs no sum. What it meets may be the caller's own shard, so is left alone
  // too.
  kOwn,
  // Of a node whose results stand for the parameters that are its inputs, in order.
  kParameters,
};

// Whether a parameter is split over a group. To be set once, before any forward pass.
using ShardTest = std::function<bool(const at::Tensor&, const collective::Group&)>;
void recognize_shards_by(ShardTest test);

// Says where the op that made `x` lies. It does nothing if `x` has no history.
void mark(const at::Tensor& x, Side side);

// `x`, marked as inside. One without a history gets an empty one, so that its uses can be followed.
at::Tensor marked_inside(const at::Tensor& x);

// `x` for use inside. Layers that read the same tensor share one sum of its gradient.
at::Tensor brought_inside(const at::Tensor& x, bool by_tokens, const collective::Group& group);

// `x`, for an op that joins the ranks' parts. On the way back, every gradient that passes from
// inside to outside is summed over the group.
at::Tensor leaving_region(const at::Tensor& x, const collective::Group& group);

}  // namespace instep::parallel
