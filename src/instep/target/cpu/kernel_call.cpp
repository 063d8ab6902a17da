#include "instep/target/cpu/kernel_call.h"

#include <algorithm>
#include <ranges>

namespace instep::target {
namespace {

bool keeps_order(const hlo::Instruction& op) {
  return op.name == "stablehlo.reshape" || op.name == "stablehlo.convert" ||
         op.name == "instep.seal";
}

// The place among a fragment's parameters of what a value is, in another shape at most. Or -1.
int parameter_behind(const hlo::Block& body, int value) {
  for (const auto& op : body.instructions | std::views::reverse) {
    if (op.name == "stablehlo.reshape" && op.results[0] == value) value = op.operands[0];
  }
  const auto found = std::ranges::find(body.arguments, value);
  return found == body.arguments.end() ? -1 : static_cast<int>(found - body.arguments.begin());
}

bool is_plain(const graph::Fragment& fragment) {
  return fragment.results.size() == 1 && fragment.checks.empty() && !fragment.has_effect;
}

}  // namespace

std::optional<KernelCall> KernelCall::of(const graph::Program& program, const graph::Flow& flow,
                                         int call, std::string_view kernel) {
  const graph::Fragment& fragment = *program.calls[call];
  const hlo::Block& body = fragment.function.body;
  const auto op = std::ranges::find_if_not(body.instructions, keeps_order);
  if (!is_plain(fragment) || op == body.instructions.end() || op->name != "stablehlo.custom_call" ||
      op->words("target") != text("instep.", kernel) ||
      !std::all_of(op + 1, body.instructions.end(), keeps_order) ||
      std::ranges::count(body.instructions, "stablehlo.convert", &hlo::Instruction::name) > 1) {
    return std::nullopt;
  }
  KernelCall found;
  std::span<const int64_t> views = op->list(hlo::KernelView::kAttribute);
  for (size_t next = 0; !views.empty();) {
    Operand& operand = found.operands.emplace_back();
    const std::optional view = hlo::KernelView::take(views);
    if (!view) continue;
    const int parameter = parameter_behind(body, op->operands[next++]);
    const auto kind = &graph::Parameter::kind;
    constexpr auto kArray = graph::Parameter::Kind::kArray;
    if (parameter < 0 || fragment.parameters[parameter].kind != kArray) return std::nullopt;
    const auto before = std::span(fragment.parameters).first(parameter);
    operand = {flow.operands(call)[std::ranges::count(before, kArray, kind)], *view};
  }
  return found;
}

bool is_conversion(const graph::Fragment& fragment) {
  const auto& ops = fragment.function.body.instructions;
  return is_plain(fragment) && fragment.array_count() == 1 &&
         std::ranges::all_of(ops, keeps_order) &&
         std::ranges::count(ops, "stablehlo.convert", &hlo::Instruction::name) == 1;
}

}  // namespace instep::target
