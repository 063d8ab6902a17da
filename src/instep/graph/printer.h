#pragma once

#include <optional>
#include <string>
#include <vector>

#include "instep/graph/program.h"

namespace instep::graph {

// For each call, the arrays to pass through one optimization barrier after it. Or empty, for none.
using Barriers = std::vector<std::vector<int>>;

// Gives all that follows the name in a `func.func`.
using Define = std::string (*)(const FragmentPtr& fragment);

struct Printing {
  Barriers barriers;
  // If not, they are constants, and a compiler drops the seals that subtract them.
  bool hides_zeros = true;
  // Whether the user's lines become comments.
  bool has_lines = false;
};

// The StableHLO module. It takes the inputs, then the buffers of numbers. It returns the outputs,
// then a vector of the checks' verdicts if there are any.
std::string print(const Program& program, Define define, const Printing& options);

// For the location that a compiler gives an op of a partitioned program, the call that it serves.
std::optional<size_t> call_at(std::string_view location);

}  // namespace instep::graph
