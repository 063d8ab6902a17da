#pragma once

#include <span>
#include <string>

#include "instep/graph/program.h"

namespace instep::advice {

// The first thing that sets a program apart from an earlier one, in a user's words.
struct Difference {
  // Null if no op is to blame, or if its line is not known.
  Line line = nullptr;
  std::string description;
  std::string cure;
  // Whether the cure is to keep to a few shapes, which a library may have its own way of doing.
  bool is_in_shapes = false;
  bool is_in_inputs = false;
  bool has_same_ops = false;
  // Greater for an earlier program that is more like this one.
  size_t likeness = 0;
};

Difference difference(const graph::Program& now, const graph::Program& before);

// Programs of two processes are compared by a mark for each call. All zeros stand for no call.
struct CallMark {
  uint64_t fragment = 0;
  // The arrays that it takes, and which of its results are kept.
  uint64_t arrays = 0;
};

// The first call in which two programs differ.
struct Parting {
  size_t call = 0;
  bool has_same_fragments = false;
};

std::vector<CallMark> marks_of(const graph::Program& program);
// The two lists are of one length.
Parting find_parting(std::span<const CallMark> a, std::span<const CallMark> b);
// What this program does there, such as "runs aten::mm (f32[2, 3]) at train.py:12".
std::string account_of(const graph::Program& program, Parting parting);

}  // namespace instep::advice
