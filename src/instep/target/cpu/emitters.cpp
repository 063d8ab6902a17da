#include "instep/target/cpu/emitters.h"

#include <algorithm>
#include <unordered_set>

namespace instep::target {
namespace {

bool repeats_its_loops(const graph::Program& program) {
  constexpr size_t kCostOfNewer = 3;
  constexpr size_t kCostOfStarting = 64;
  size_t loops = 0;
  size_t with_numbers = 0;
  std::unordered_set<int64_t> distinct;
  for (const graph::FragmentPtr& call : program.calls) {
    if (call->is_kernel()) continue;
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
    is_from_loop.insert(is_from_loop.end(), call->results.size(), !call->is_kernel());
  }
  int64_t bytes = 0;
  for (const auto& [array, donor] : program.outputs) {
    if (donor >= 0 && is_from_loop[array]) bytes += program.inputs[donor].bytes();
  }
  return bytes >= kMuch;
}

}  // namespace

bool suits_newer_emitters(const graph::Program& program) {
  // The two round exp and its like differently, which XLA gets only in such a call.
  const auto has_open_bits = [](const graph::FragmentPtr& call) {
    return call->runner == graph::Runner::kCompiler && !call->has_effect;
  };
  if (std::ranges::any_of(program.calls, has_open_bits)) return false;
  return repeats_its_loops(program) || loops_overwrite_much(program);
}

}  // namespace instep::target
