#pragma once

#include <vector>

#include "instep/graph/program.h"

namespace instep::graph {

// For each call, the arrays to pass through one optimization barrier after it. They keep XLA from
//
// - fusing a chain of any length into one loop, which takes LLVM quadratic time or worse;
// - repeating cheap arithmetic in each consumer, when the result is in memory anyway because a
//   kernel reads it or it is an output: a residual stream would cost the square of the depth;
// - copying a donated input, as it does unless it sees that each read precedes the overwriting: a
//   weight's update does not depend on the product that takes the gradient back through it.
//
// The last two are faults of the CPU's compiler, so they apply only to programs that call kernels.
std::vector<std::vector<int>> place_barriers(const Program& program);

}  // namespace instep::graph
