#pragma once

// What the partitioner has done to a program, in the user's terms.

#include <string>
#include <vector>

#include "instep/graph/program.h"

namespace instep::advice {

// Such as "aten::mm at train.py:12". The call after the last stands for one that is not known.
std::string place_of(const graph::Program& program, size_t call);

struct WholeArray {
  int64_t bytes;
  // Its type, and the op that makes it or first takes it.
  std::string description;
};

// The large arrays that every device has all of, the largest first.
std::vector<WholeArray> large_whole_arrays(const graph::Program& program);

}  // namespace instep::advice
