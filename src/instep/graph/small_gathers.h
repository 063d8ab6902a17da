#pragma once

#include "instep/graph/propagation.h"

namespace instep::graph {

// A gather of a bias takes as long as its devices take to meet. So this gathers together, in a new
// first call, the small inputs that kernels will need whole. It adds no call if there are none.
void merge_small_gathers(Program& program, Propagation& found);

}  // namespace instep::graph
