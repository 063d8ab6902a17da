#include "instep/interpreter/fragments.h"

#include <shared_mutex>
#include <unordered_map>

#include "instep/hlo/custom_call.h"
#include "instep/hlo/syntax.h"
#include "instep/interpreter/rules.h"

namespace instep::interpreter {
namespace {

struct Survey {
  void add(const hlo::Block& block, bool is_region) {
    for (const hlo::Instruction& op : block.instructions) {
      const hlo::DType result = types[op.results[0]].dtype;
      const hlo::DType operand = op.operands.empty() ? result : types[op.operands.back()].dtype;
      if (op.name == "stablehlo.scatter") {
        const hlo::Block& region = op.regions[0];
        has_unknown_op |= !replaces(region) && !exact_primitive(lone_op_of(region), operand);
        has_open_bits |= !replaces(region) && is_half(operand);
      } else if (op.name == "stablehlo.convert") {
        has_open_bits |=
            is_half(result) && operand != hlo::DType::kF32 && operand != hlo::DType::kBool;
      } else if (has_own_rule(op.name)) {
        for (const hlo::Block& region : op.regions) add(region, true);
      } else if (op.name != "stablehlo.compare" &&
                 hlo::element_count(types[op.results[0]].shape) > 0) {
        add_elementwise(op.name, operand, is_region);
      }
    }
  }

  void add_elementwise(std::string_view op, hlo::DType dtype, bool is_in_region) {
    const hlo::DType wide = is_half(dtype) ? hlo::DType::kF32 : dtype;
    if (exact_primitive(op, wide)) {
      // Nothing seals these, and a reduction's order is the compiler's choice.
      has_open_bits |=
          is_half(dtype) ? op != "stablehlo.select" : is_in_region && is_float(dtype) && rounds(op);
      return;
    }
    has_open_bits = true;
    has_unknown_op |= !approximation(op, wide).primitive;
  }

  const std::vector<hlo::Type>& types;
  bool has_unknown_op = false;
  bool has_open_bits = false;
};

// The fragments that compiled programs call, which those keep alive.
struct Names {
  std::shared_mutex mutex;
  std::unordered_map<int64_t, std::weak_ptr<const graph::Fragment>> fragments;
  size_t swept_at = 0;
};

Names& names() {
  static auto* known = new Names;
  return *known;
}

// Its digest, unless another has that name. So other processes print the same program.
int64_t name_for(const graph::FragmentPtr& fragment) {
  const std::scoped_lock lock(names().mutex);
  auto& fragments = names().fragments;
  if (fragments.size() > 2 * names().swept_at) {
    std::erase_if(fragments, [](const auto& entry) { return entry.second.expired(); });
    names().swept_at = fragments.size();
  }
  auto name = static_cast<int64_t>(fragment->digest >> 2U);
  while (!fragments[name].expired() && fragments[name].lock() != fragment) ++name;
  fragments[name] = fragment;
  return name;
}

}  // namespace

graph::Runner runner_for(const hlo::Function& function) {
  Survey survey{function.types};
  survey.add(function.body, false);
  if (survey.has_unknown_op) return graph::Runner::kCompiler;
  return survey.has_open_bits ? graph::Runner::kInterpreter : graph::Runner::kEither;
}

const Routine& routine_of(const graph::Fragment& fragment) {
  graph::Fragment::Planned& planned = *fragment.planned;
  std::call_once(planned.once, [&] {
    planned.routine =
        std::make_shared<Routine>(Planner::plan(fragment.function.types, fragment.function.body));
  });
  return *planned.routine;
}

std::string definition_for(const graph::FragmentPtr& fragment) {
  const hlo::Function& function = fragment->function;
  if (fragment->runner != graph::Runner::kInterpreter) return definition_of(function);
  hlo::Builder builder;
  hlo::CustomCall call{.target = "instep.interpret",
                       .attributes = {{"name", name_for(fragment)}},
                       .has_side_effect = fragment->has_effect};
  for (const int value : function.body.arguments)
    call.operands.push_back(builder.parameter(function.types[value]));
  for (const int value : function.body.results) call.results.push_back(function.types[value]);
  call.results.push_back({hlo::DType::kU8, {routine_of(*fragment).scratch_bytes}});
  hlo::Values results = call.emit(builder);
  results.pop_back();
  return definition_of(builder.finish(results));
}

const Routine& routine_named(int64_t name) {
  const std::shared_lock lock(names().mutex);
  return routine_of(*names().fragments.at(name).lock());
}

}  // namespace instep::interpreter
