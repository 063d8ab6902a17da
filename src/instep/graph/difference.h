#pragma once

#include <string>

#include "instep/graph/program.h"

namespace instep::graph {

// The first thing that sets a program apart from an earlier one, in a user's words.
struct Difference {
  // Null if no op is to blame, or if its line is not known.
  Line line = nullptr;
  std::string description;
  std::string cure;
  bool has_same_ops = false;
  // Greater for an earlier program that is more like this one.
  size_t likeness = 0;
};

Difference difference(const Program& now, const Program& before);

}  // namespace instep::graph
