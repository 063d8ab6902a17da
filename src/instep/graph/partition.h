#pragma once

#include "instep/graph/propagation.h"

namespace instep::graph {

// The same calls for XLA's partitioner: each array is held and constrained as was found, each
// kernel runs on its device's part, and ops on manual parts run on each device apart.
Program partitioned(const Program& program, const Propagation& found);

}  // namespace instep::graph
