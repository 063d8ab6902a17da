#include "instep/target/cpu/barriers.h"

#include <algorithm>
#include <limits>
#include <span>

#include "instep/graph/flow.h"

namespace instep::target {
namespace {

constexpr int kLongestFusion = 64;
// XLA copies a shared op into each of its readers, so ops that feed each other crosswise multiply.
constexpr int kMostCopiedOps = 12;

struct Call {
  bool is_kernel = false;
  std::span<const int> operands;
  int first_result = 0;
  int end_of_results = 0;
};

struct Uses {
  int reads = 0;
  int first_reader = std::numeric_limits<int>::max();
  int last_reader = -1;
  // The last kernel to read it before the last reader does.
  int earlier_kernel = -1;
  bool is_in_memory = false;
  // Zero for one that outlives the program.
  int64_t freed_bytes = 0;
};

std::vector<Call> calls_of(const graph::Program& program) {
  const graph::Flow flow(program);
  std::vector<Call> calls;
  for (size_t i = 0; i < program.calls.size(); ++i) {
    calls.push_back({.is_kernel = program.calls[i]->is_kernel(),
                     .operands = flow.operands(i),
                     .first_result = flow.first_result[i],
                     .end_of_results = flow.first_result[i + 1]});
  }
  return calls;
}

std::vector<Uses> uses_of(const graph::Program& program, const std::vector<Call>& calls) {
  std::vector<Uses> uses(calls.back().end_of_results);
  const bool has_kernels = std::ranges::any_of(calls, &Call::is_kernel);
  for (int i = 0; i < std::ssize(calls); ++i) {
    for (const int operand : calls[i].operands) {
      Uses& array = uses[operand];
      if (array.last_reader == i) continue;
      if (array.reads++ > 0 && calls[array.last_reader].is_kernel)
        array.earlier_kernel = array.last_reader;
      array.first_reader = std::min(array.first_reader, i);
      array.last_reader = i;
      array.is_in_memory |= calls[i].is_kernel;
    }
    int array = calls[i].first_result;
    for (const hlo::Type& type : program.calls[i]->results)
      uses[array++].freed_bytes = type.bytes();
  }
  for (const graph::Program::Output& output : program.outputs) {
    ++uses[output.array].reads;
    uses[output.array].is_in_memory = has_kernels || output.donor >= 0;
    uses[output.array].freed_bytes = 0;
  }
  return uses;
}

// Ties each kernel that frees more than it makes to the next one that does not.
void hasten_shrinking_kernels(const graph::Program& program, const std::vector<Call>& calls,
                              const std::vector<Uses>& uses, graph::Barriers& barriers) {
  std::vector<int> waiting;
  for (int i = 0; i < std::ssize(calls); ++i) {
    const Call& call = calls[i];
    if (!call.is_kernel || call.first_result == call.end_of_results) continue;
    int64_t growth = 0;
    for (const hlo::Type& type : program.calls[i]->results) growth += type.bytes();
    for (const int operand : call.operands) {
      if (uses[operand].last_reader == i) growth -= uses[operand].freed_bytes;
    }
    if (growth < 0) {
      waiting.push_back(call.first_result);
      continue;
    }
    std::erase_if(waiting, [&](int array) { return uses[array].first_reader <= i; });
    if (waiting.empty()) continue;
    barriers[i].push_back(call.first_result);
    barriers[i].insert(barriers[i].end(), waiting.begin(), waiting.end());
    waiting.clear();
  }
}

}  // namespace

graph::Barriers place_barriers(const graph::Program& program) {
  const std::vector<Call> calls = calls_of(program);
  if (calls.empty()) return {};
  const std::vector<Uses> uses = uses_of(program, calls);
  graph::Barriers barriers(calls.size());

  // For each array, how many fusible ops lead to it: in a row, and along all paths.
  std::vector<int> chains(uses.size());
  std::vector<int> trees(uses.size());
  for (size_t i = 0; i < calls.size(); ++i) {
    const Call& call = calls[i];
    if (call.is_kernel) continue;
    int chain = 0;
    int tree = 1;
    for (const int operand : call.operands) {
      chain = std::max(chain, chains[operand] + 1);
      tree += trees[operand];
    }
    for (int array = call.first_result; array < call.end_of_results; ++array) {
      const bool is_scalar = program.calls[i]->results[array - call.first_result].rank() == 0;
      const bool is_costly = (uses[array].is_in_memory && !is_scalar) || tree > kMostCopiedOps;
      if ((is_costly && uses[array].reads > 1) || chain >= kLongestFusion) {
        barriers[i].push_back(array);
      } else {
        chains[array] = chain;
        trees[array] = std::min(tree, kMostCopiedOps);
      }
    }
  }

  hasten_shrinking_kernels(program, calls, uses, barriers);
  for (const graph::Program::Output& output : program.outputs) {
    const int reader = output.donor >= 0 ? uses[output.donor].earlier_kernel : -1;
    if (reader < 0 || calls[reader].first_result == calls[reader].end_of_results) continue;
    if (barriers[reader].empty()) barriers[reader].push_back(calls[reader].first_result);
    barriers[reader].push_back(output.donor);
  }
  return barriers;
}

}  // namespace instep::target
