#include "instep/advice/partitioning.h"

#include <algorithm>

#include "instep/graph/flow.h"

namespace instep::advice {

std::string place_of(const graph::Program& program, size_t call) {
  if (call >= program.calls.size())
    return text("the step that ends at ", *program.line_near(program.calls.size() - 1));
  return text(program.calls[call]->op, " at ", *program.line_near(call));
}

std::vector<WholeArray> large_whole_arrays(const graph::Program& program) {
  constexpr int64_t kLargeBytes = int64_t{16} << 20U;
  if (program.shardings.empty()) return {};
  const graph::Flow flow(program);
  std::vector<WholeArray> found;
  std::vector<bool> is_seen(flow.types.size());
  const auto note = [&](int array, std::string_view role, size_t call) {
    const hlo::Type& type = *flow.types[array];
    if (is_seen[array] || !program.shardings[array]->is_whole() || type.bytes() < kLargeBytes)
      return;
    is_seen[array] = true;
    found.push_back({type.bytes(), text(type.dtype, "[", join(type.shape), "], ", role, " of ",
                                        place_of(program, call))});
  };
  for (size_t call = 0; call < program.calls.size(); ++call) {
    for (const int array : flow.operands(call)) note(array, "an input", call);
    for (int array = flow.first_result[call]; array < flow.first_result[call + 1]; ++array)
      note(array, "a result", call);
  }
  std::ranges::stable_sort(found, std::greater(), &WholeArray::bytes);
  return found;
}

}  // namespace instep::advice
