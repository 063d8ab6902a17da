#include "instep/target/cpu/emitters.h"

#include <algorithm>
#include <unordered_set>

namespace instep::target {
namespace {

// The two kinds round these differently, and bits must not depend on where steps end.
bool rounds_differently(const graph::FragmentPtr& call) { return call->traits.has_approximation; }

bool repeats_its_loops(const graph::Program& program) {
  constexpr size_t kCostOfNewer = 3;
  constexpr size_t kCostOfStarting = 64;
  size_t loops = 0;
  size_t with_numbers = 0;
  std::unordered_set<int64_t> distinct;
  for (const graph::FragmentPtr& call : program.calls) {
    if (call->traits.has_custom_call) continue;
    ++loops;
    if (std::ranges::count(call->parameters, graph::Parameter::Kind::kNumber,
                           &graph::Parameter::kind) > 0) {
      ++with_numbers;
    } else {
      distinct.insert(call->id);
    }
  }
  return kCostOfStarting + kCostOfNewer * (with_numbers + distinct.size()) < loops;
}

// As an optimizer's do, unless it is fused.
bool loops_overwrite_much(const graph::Program& program) {
  // Scalar code loses milliseconds on this much, which repays the compiler in a few hundred steps.
  constexpr int64_t kMuch = int64_t{8} << 20U;
  std::vector<bool> is_from_loop(program.inputs.size());
  for (const graph::FragmentPtr& call : program.calls) {
    is_from_loop.insert(is_from_loop.end(), call->results.size(), !call->traits.has_custom_call);
  }
  int64_t bytes = 0;
  for (const auto& [array, donor] : program.outputs) {
    if (donor >= 0 && is_from_loop[array]) bytes += program.inputs[donor].bytes();
  }
  return bytes >= kMuch;
}

}  // namespace

bool suits_newer_emitters(const graph::Program& program) {
  return std::ranges::none_of(program.calls, rounds_differently) &&
         (repeats_its_loops(program) || loops_overwrite_much(program));
}

}  // namespace instep::target
