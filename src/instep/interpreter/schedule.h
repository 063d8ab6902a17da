#pragma once

#include <vector>

#include "instep/graph/program.h"
#include "instep/interpreter/routine.h"

namespace instep::interpreter {

// Where a program's arrays lie, and which of its calls run together. Its temporaries share one
// block, each from its making to its last use, and an op works in place where it can.
struct Schedule {
  // Memory that holds one array, and then each that overwrites it. Those of the inputs come first.
  struct Home {
    int64_t bytes = 0;
    int first_call = -1;
    // The end of the batch that last uses it.
    int last_call = -1;
    // The output that it holds in the end, if any. Otherwise it is an input's, or a temporary's.
    int output = -1;
    // Of its last array.
    const hlo::Type* type = nullptr;
    // For a temporary: the output's home in which it lies, or -1 for the arena, and where.
    int host = -1;
    int64_t offset = 0;
    // If a batch makes it and uses it up, each thread holds only its current part, at that offset.
    bool is_in_parts = false;
  };

  struct Call {
    const Routine* routine = nullptr;
    // Sweeps of one size form a batch, which runs part by part while each is in the cache.
    int last_of_batch = 0;
    int64_t scratch_offset = 0;
    // For the first of a batch: what each thread needs for the parts.
    int64_t part_bytes = 0;
  };

  explicit Schedule(const graph::Program& program);

  std::vector<Call> calls;
  // For each array.
  std::vector<int> home_of;
  std::vector<Home> homes;
  int64_t arena_bytes = 0;
  int64_t output_bytes = 0;
};

}  // namespace instep::interpreter
