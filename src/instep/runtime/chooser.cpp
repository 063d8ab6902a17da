#include "instep/runtime/chooser.h"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <utility>

#include <c10/util/Exception.h>

#include "instep/graph/outline.h"
#include "instep/interpreter/fragments.h"
#include "instep/runtime/compiled.h"

namespace instep::runtime {
namespace {

// A loop's first step or two often differ from the rest.
constexpr int64_t kFewestRuns = 3;
// How long a training loop that has settled is expected to go on.
constexpr int64_t kStepsAhead = 200;

Compiling compiling_by_environment() {
  const char* given = std::getenv("INSTEP_COMPILE");
  const std::string_view value = given ? given : "";
  if (value == "always") return Compiling::kAlways;
  if (value == "never") return Compiling::kNever;
  TORCH_CHECK_VALUE(value.empty() || value == "auto", "INSTEP_COMPILE is \"", value,
                    "\". Set it to auto, always or never.");
  return Compiling::kWhenItPays;
}

// XLA spends its time on the ops that it fuses, and saves their trips through memory. It is slower
// to call a kernel. The figures are microseconds on two cores of a Zen 3. Only their ratios matter.
int64_t break_even_of(const graph::Program& program) {
  constexpr double kCostOfAProgram = 30'000;
  constexpr double kCostOfAKernel = 500;
  constexpr double kCostOfALoop = 5'000;
  constexpr double kLossOfAKernel = 8;
  constexpr double kGainOfALoop = 0.3;
  constexpr double kGainOfAByte = 1.5e-5;
  constexpr double kGainOfACachedByte = 5e-6;
  // Where a part of an array is written, XLA often copies all of it.
  constexpr double kLossOfAByte = 2e-4;
  constexpr double kMostCachedBytes = 2 << 20U;
  const graph::Outline outline(program);
  double cost = kCostOfAProgram;
  double gain = -kLossOfAKernel;
  for (size_t i = 0; i < program.calls.size(); ++i) {
    const graph::Fragment& call = *program.calls[i];
    if (!outline.is_repeat[i]) cost += call.is_kernel() ? kCostOfAKernel : kCostOfALoop;
    gain += call.is_kernel() ? -kLossOfAKernel : kGainOfALoop;
    if (call.is_kernel()) continue;
    const interpreter::Routine& routine = interpreter::routine_of(call);
    for (size_t k = 0; k < call.results.size(); ++k) {
      const auto bytes = static_cast<double>(call.results[k].bytes());
      if (routine.sweep) {
        gain += bytes * (bytes > kMostCachedBytes ? kGainOfAByte : kGainOfACachedByte);
      } else if (routine.updates_a_copy && !routine.may_overwrite[k].empty()) {
        gain -= bytes * kLossOfAByte;
      }
    }
  }
  return gain < 1 ? std::numeric_limits<int64_t>::max() : static_cast<int64_t>(cost / gain) + 1;
}

}  // namespace

std::atomic<Compiling>& compiling() {
  static std::atomic<Compiling> chosen = compiling_by_environment();
  return chosen;
}

bool Chooser::interprets(const graph::Step& step, graph::Ending ending) {
  const graph::Program& program = *step.program;
  History& history = history_of(step.compiled->digest());
  ++history.runs;
  const Compiling mode = compiling();
  const bool needs_compiler =
      std::ranges::count(program.calls, graph::Runner::kCompiler, &graph::Fragment::runner) > 0;
  const bool may_choose = mode == Compiling::kWhenItPays && !needs_compiler;
  if (may_choose && !history.is_compiled) history.is_compiled = pays(program, history);
  const bool is_compiled =
      may_choose ? history.is_compiled : needs_compiler || mode == Compiling::kAlways;
  history.programs_known = programs_;
  has_seen_backward_ |= program.backward_end > 0;
  if (ending != graph::Ending::kOwnAccord && std::exchange(has_seen_backward_, false))
    ++training_steps_;
  return !is_compiled;
}

Chooser::History& Chooser::history_of(uint64_t digest) {
  constexpr int64_t kProgramsRemembered = 8192;
  if (const auto known = histories_.find(digest); known != histories_.end()) return known->second;
  if (++programs_ % kProgramsRemembered == 0) {
    std::erase_if(histories_, [&](const auto& each) {
      return each.second.programs_known < programs_ - kProgramsRemembered;
    });
  }
  return histories_[digest] = {.first_step = training_steps_};
}

// A program is expected to run as often again as it has, which at worst doubles the least wait.
// One that is part of every step of a training loop that has stopped changing will run far more.
bool Chooser::pays(const graph::Program& program, History& history) const {
  if (history.runs < kFewestRuns) return false;
  if (history.break_even == 0) history.break_even = break_even_of(program);
  const int64_t steps = training_steps_ - history.first_step;
  const int64_t runs_in_a_step = steps + 1 >= kFewestRuns ? (history.runs - 1) / steps : 0;
  const int64_t ahead = history.programs_known == programs_ ? runs_in_a_step * kStepsAhead : 0;
  return std::max(history.runs, ahead) >= history.break_even;
}

}  // namespace instep::runtime
