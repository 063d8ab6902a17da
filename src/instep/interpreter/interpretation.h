#pragma once

#include <functional>
#include <vector>

#include "instep/graph/step.h"
#include "instep/interpreter/schedule.h"

namespace instep::interpreter {

// A program, ready to run op by op.
class Interpretation {
 public:
  using Allocate = std::function<pjrt::Buffer(const hlo::Type&)>;

  explicit Interpretation(const graph::Program& program) : schedule_(program) {}

  // Beside its inputs.
  int64_t needed_bytes() const { return schedule_.arena_bytes + schedule_.output_bytes; }
  // Fills in the step's outputs, and returns its checks' verdicts. If one has failed, it stops
  // where a compiled program would.
  std::vector<int64_t> run(const graph::Step& step, const Allocate& allocate) const;

 private:
  Schedule schedule_;
};

}  // namespace instep::interpreter
