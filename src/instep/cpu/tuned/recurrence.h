#pragma once

#include "instep/base/cell.h"
#include "instep/base/parallel_for.h"
#include "instep/cpu/tuned/matrix.h"

namespace instep::cpu::tuned {

// One direction of one layer. Arrays are contiguous, with their rows as in a PackedSequence.
struct Recurrence {
  Cell cell;
  // How many samples each step has, which never grows.
  Offsets step_sizes;
  bool is_reversed;
  // [gates * width, width]
  Matrix weights;
  // For each sample. They hold the first states, and then the last; or their gradients in reverse.
  float* hidden;
  float* memory;
  // For each row: the state that it got, and its notes.
  float* previous;
  float* notes;
  ParallelFor parallel_for;
};

}  // namespace instep::cpu::tuned
