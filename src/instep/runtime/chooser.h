#pragma once

#include <atomic>
#include <unordered_map>

#include "instep/graph/step.h"

namespace instep::runtime {

enum class Compiling : uint8_t { kWhenItPays, kAlways, kNever };

// It starts as INSTEP_COMPILE says. Steps that the interpreter cannot run are always compiled.
std::atomic<Compiling>& compiling();

// Decides which of one device's steps are interpreted. It counts, and never reads a clock, so a
// script's steps go the same way in every run.
class Chooser {
 public:
  // For each step, as it is launched.
  bool interprets(const graph::Step& step, graph::Ending ending);

 private:
  struct History {
    int64_t runs = 0;
    // The counts of training steps at its first run, and of programs at its latest.
    int64_t first_step = 0;
    int64_t programs_known = 0;
    // After how many runs compiling it would have paid. Zero until that is asked.
    int64_t break_even = 0;
    bool is_compiled = false;
  };

  History& history_of(uint64_t digest);
  bool pays(const graph::Program& program, History& history) const;

  // By digest. The engine's cache will not do, since what it drops depends on timing.
  std::unordered_map<uint64_t, History> histories_;
  int64_t programs_ = 0;
  int64_t training_steps_ = 0;
  bool has_seen_backward_ = false;
};

}  // namespace instep::runtime
