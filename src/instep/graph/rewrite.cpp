#include "instep/graph/rewrite.h"

#include <numeric>

#include "instep/graph/flow.h"

namespace instep::graph {
namespace {

using Places = std::array<int64_t, kNumberDTypes.size()>;

// For each call and for the end, where its numbers start, in bytes.
std::vector<Places> number_places(const Program& program) {
  Places next;
  for (size_t i = 0; i < next.size(); ++i)
    next[i] = program.number_counts[i] > 0 ? reserved_places(i) * byte_size(kNumberDTypes[i]) : 0;
  std::vector<Places> places{next};
  for (const FragmentPtr& call : program.calls) {
    for (const auto& [kind, type] : call->parameters) {
      if (kind == Parameter::Kind::kNumber) next[number_buffer_of(type.dtype)] += type.bytes();
    }
    places.push_back(next);
  }
  return places;
}

}  // namespace

void rewrite(Step& step, const std::vector<Rewritten>& calls) {
  const Program& old = *step.program;
  const Flow flow(old);
  const std::vector<Places> places = number_places(old);
  Program program{.inputs = old.inputs, .new_output_bytes = old.new_output_bytes};
  decltype(step.numbers) numbers;
  const auto keep_numbers = [&](const Places& begin, const Places& end) {
    for (size_t i = 0; i < numbers.size(); ++i) {
      numbers[i].insert(numbers[i].end(), step.numbers[i].begin() + begin[i],
                        step.numbers[i].begin() + end[i]);
      program.number_counts[i] = std::ssize(numbers[i]) / byte_size(kNumberDTypes[i]);
    }
  };
  keep_numbers({}, places[0]);
  std::vector<int> renamed(flow.types.size());
  std::iota(renamed.begin(), renamed.end(), 0);
  for (int next = flow.first_result[0]; const auto& [origin, fragment, operands, results] : calls) {
    program.add(fragment ? fragment : old.calls[origin], old.lines[origin]);
    if (origin < old.backward_end) program.backward_end = program.calls.size();
    for (const int array : fragment ? operands : flow.operands(origin))
      program.wiring.push_back(renamed[array]);
    for (const int array : results) renamed[array] = next++;
    if (fragment) continue;
    keep_numbers(places[origin], places[origin + 1]);
    for (int array = flow.first_result[origin]; array < flow.first_result[origin + 1]; ++array)
      renamed[array] = next++;
  }
  for (const auto& [array, donor] : old.outputs) program.outputs.push_back({renamed[array], donor});
  step.numbers = std::move(numbers);
  step.program = std::make_shared<const Program>(std::move(program));
}

}  // namespace instep::graph
