#include <algorithm>
#include <cstring>

#include "instep/hlo/custom_call.h"
#include "instep/interpreter/invocation.h"
#include "instep/interpreter/rules.h"

namespace instep::interpreter::rules {
namespace {

using Settings = std::span<const hlo::Attributes::value_type>;

class InterpretedInvocation final : public Invocation {
 public:
  InterpretedInvocation(std::span<const Buffer> buffers, size_t operands, const Threads& threads,
                        Settings settings)
      : Invocation(buffers.first(operands), buffers.subspan(operands), threads),
        settings_(settings) {}

 private:
  bool find(std::string_view name, Setting& setting) const override {
    const auto found = std::ranges::find(settings_, name, &Settings::value_type::first);
    if (found == settings_.end()) return false;
    std::visit([&](const auto& held) { setting = held; }, found->second);
    return true;
  }

  Settings settings_;
};

std::vector<int> areas_in(const std::vector<View>& views) {
  std::vector<int> areas(views.size());
  std::ranges::transform(views, areas.begin(), &View::area);
  return areas;
}

}  // namespace

Terms custom_call(Planner& planner, const hlo::Instruction& op, const Terms& operands) {
  const hlo::Shape& in_place = op.list("in_place");
  std::vector<bool> is_written(operands.size());
  for (const int64_t operand : in_place) {
    if (operand >= 0) is_written[operand] = true;
  }
  std::vector<View> views;
  for (size_t i = 0; i < operands.size(); ++i) {
    views.push_back(is_written[i] ? planner.copy_of(operands[i]) : planner.plain(operands[i]));
  }
  Terms results;
  for (size_t i = 0; i < in_place.size(); ++i) {
    results.push_back(planner.term(in_place[i] >= 0 ? views[in_place[i]]
                                                    : planner.fresh(planner.result_of(op, i))));
    views.push_back(planner.view_of(results.back()));
  }
  const std::vector<int> areas = areas_in(views);
  // The settings are the fragment's, which outlives its routine.
  planner.add(areas, [views = std::move(views), handler = handler_for(op.words("target")),
                      count = operands.size(),
                      settings = hlo::CustomCall::settings_of(op)](const Frame& frame) {
    c10::SmallVector<Buffer, 12> buffers;
    for (const View& view : views)
      buffers.push_back({view.type.dtype, view.type.shape, frame.at(view)});
    handler(InterpretedInvocation(buffers, count, frame.threads, settings));
  });
  return results;
}

Terms while_loop(Planner& planner, const hlo::Instruction& op, const Terms& operands) {
  const Routine goes_on = Planner::plan(planner.types(), op.regions[0]);
  const Routine body = Planner::plan(planner.types(), op.regions[1]);
  // The state, the next state, the answer of `goes_on`, and the scratch memory of both.
  std::vector<View> views;
  Terms results;
  for (Term* x : operands) results.push_back(planner.term(views.emplace_back(planner.copy_of(x))));
  for (const Term* x : operands) views.push_back(planner.fresh(x->type));
  views.push_back(planner.fresh({.dtype = hlo::DType::kBool}));
  views.push_back(
      planner.fresh({hlo::DType::kU8, {std::max(goes_on.scratch_bytes, body.scratch_bytes)}}));
  planner.add(areas_in(views), [=, count = std::ssize(operands)](const Frame& frame) {
    std::vector<void*> states;
    for (const View& view : views) states.push_back(frame.at(view));
    std::vector<void*> test(states.begin(), states.begin() + count);
    const auto* answer = static_cast<const bool*>(test.emplace_back(states[2 * count]));
    while (true) {
      goes_on.run(test, states.back(), frame.threads);
      if (!*answer) return;
      body.run(states, states.back(), frame.threads);
      for (int64_t i = 0; i < count; ++i)
        std::memcpy(states[i], states[count + i], views[i].type.bytes());
    }
  });
  return results;
}

}  // namespace instep::interpreter::rules
