#pragma once

#include <span>
#include <vector>

#include "instep/graph/step.h"

namespace instep::graph {

// Some neighbouring calls of a program, as a program of their own.
struct Piece {
  std::shared_ptr<const Program> program;
  // As arrays of the whole.
  std::vector<int> inputs;
  std::vector<int> outputs;
  size_t first_call = 0;
  // Where its own start, in the whole's buffers of numbers and among its checks.
  std::array<int64_t, kNumberDTypes.size()> first_numbers{};
  size_t first_check = 0;
  // The size of what earlier pieces made, and is free once it has run.
  int64_t freed_bytes = 0;
};

// `cuts` are the calls that start a piece, in order, but for the first.
std::vector<Piece> split(const Program& program, std::span<const size_t> cuts);
// Together they fill in the same outputs. Dropping one that has run frees what no later one needs.
std::vector<Step> steps_of(const Step& whole, std::span<const Piece> pieces);

// Whether a program is one meeting and nothing else, with all its results kept. Replicas that agree
// on the meeting then agree on the program.
bool is_lone_meeting(const Program& program);

// The same work as several steps, which fill in the same outputs: each meeting alone, and what lies
// between them.
std::vector<Step> split_at_meetings(const Step& step);

}  // namespace instep::graph
