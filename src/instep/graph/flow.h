#pragma once

#include <span>
#include <vector>

#include "instep/graph/program.h"

namespace instep::graph {

// Where each array of a program comes from and goes to. The program must outlive it.
struct Flow {
  explicit Flow(const Program& program);

  std::span<const int> operands(size_t call) const {
    return wiring.first(first_wire[call + 1]).subspan(first_wire[call]);
  }

  std::span<const int> wiring;
  // For each call, and for the end.
  std::vector<size_t> first_wire;
  std::vector<int> first_result;
  // For each array. The last two are -1 where there is none.
  std::vector<const hlo::Type*> types;
  // On one device.
  std::vector<int64_t> bytes;
  std::vector<int> last_reader;
  std::vector<int> output;
};

}  // namespace instep::graph
