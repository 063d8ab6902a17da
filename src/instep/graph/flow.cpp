#include "instep/graph/flow.h"

namespace instep::graph {

Flow::Flow(const Program& program)
    : wiring(program.wiring), first_wire{0}, first_result{static_cast<int>(program.inputs.size())} {
  for (const hlo::Type& type : program.inputs) types.push_back(&type);
  for (const FragmentPtr& call : program.calls) {
    for (const hlo::Type& type : call->results) types.push_back(&type);
    first_wire.push_back(first_wire.back() + call->array_count());
    first_result.push_back(static_cast<int>(types.size()));
  }
  last_reader.assign(types.size(), -1);
  output.assign(types.size(), -1);
  for (int call = 0; call < std::ssize(program.calls); ++call) {
    for (const int array : operands(call)) last_reader[array] = call;
  }
  for (int i = 0; i < std::ssize(program.outputs); ++i) output[program.outputs[i].array] = i;
  for (size_t i = 0; i < types.size(); ++i)
    bytes.push_back(types[i]->bytes() /
                    (program.shardings.empty() ? 1 : program.shardings[i]->part_count()));
}

}  // namespace instep::graph
