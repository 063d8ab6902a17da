#pragma once

#include <vector>

#include "instep/graph/program.h"

namespace instep::graph {

// Where to cut a program so that what repeats is compiled once: a model's blocks, a recurrence's
// time steps, and the update, which other lengths of input share. It depends on the program alone,
// so replicas in lockstep cut alike.
struct Outline {
  explicit Outline(const Program& program);

  // The calls that start a piece, in order, but for the first.
  std::vector<size_t> cuts;
  // For each call, whether it lies in a piece like the one before.
  std::vector<bool> is_repeat;
};

}  // namespace instep::graph
