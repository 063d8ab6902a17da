#pragma once

#include <vector>

#include "instep/graph/step.h"

namespace instep::graph {

// A call of a rewritten program. Its arrays have the numbers that they had.
struct Rewritten {
  // The call whose line it has, and whose place in or after the backward pass.
  size_t origin;
  // If null, it is that call itself. Otherwise it takes no numbers.
  FragmentPtr fragment;
  std::vector<int> operands;
  std::vector<int> results;
};

// Gives the step those calls. They must make all of its outputs.
void rewrite(Step& step, const std::vector<Rewritten>& calls);

}  // namespace instep::graph
