#pragma once

#include "instep/graph/printer.h"

namespace instep::target {

// They keep XLA's CPU compiler from
//
// - fusing a chain of any length into one loop, which takes LLVM quadratic time or worse;
// - repeating cheap arithmetic in each consumer, when the result is in memory anyway because a
//   kernel reads it or it is an output: a residual stream would cost the square of the depth;
// - copying a donated input, as it does unless it sees that each read precedes the overwriting: a
//   weight's update does not depend on the product that takes the gradient back through it;
// - leaving the weights' gradients for last, while the activations that they read take more room.
//
// The last three apply only to programs that call kernels.
graph::Barriers place_barriers(const graph::Program& program);

}  // namespace instep::target
