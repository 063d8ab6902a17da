#pragma once

// Between a column-parallel layer and a row-parallel one, each rank computes a part of the model.
// Whatever else enters there (a norm's weight that all heads share, an adapter, a gate) gets only
// that part of its gradient. This finds those entries in autograd's graph, and sums them.

#include "instep/collective/collective.h"

namespace instep::parallel {

enum class Side : uint8_t {
  kOutside,
  kInside,
  // Inside, with nothing before it that needs a gradient.
  kInsideFrozen,
};

// Says where the op that made `x` lies. It does nothing if `x` has no history.
void mark(const at::Tensor& x, Side side);

// `x`, marked as inside. One without a history gets an empty one, so that its uses can be followed.
at::Tensor marked_inside(const at::Tensor& x);

// `x` for use inside. Layers that read the same tensor share one sum of its gradient.
at::Tensor brought_inside(const at::Tensor& x, const collective::Group& group);

// Where `x` lies: inside if anything that it was computed from does. On the way back, arranges for
// every gradient that passes from inside to outside to be summed over the group.
Side settle(const at::Tensor& x, const collective::Group& group);

}  // namespace instep::parallel
