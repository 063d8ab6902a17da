#include "instep/interpreter/rules.h"

#include <unordered_map>

namespace instep::interpreter {
namespace {

Terms elementwise(Planner& planner, const hlo::Instruction& op, const Terms& operands) {
  const std::string_view name = op.name == "stablehlo.compare" ? op.words("direction") : op.name;
  return {planner.apply(name, operands, planner.result_of(op).dtype)};
}

Terms constant(Planner& planner, const hlo::Instruction& op, const Terms& /*operands*/) {
  return {planner.constant(planner.result_of(op).dtype, op.integer("bits"))};
}

Terms convert(Planner& planner, const hlo::Instruction& op, const Terms& operands) {
  return {planner.convert(operands[0], planner.result_of(op).dtype)};
}

Terms seal(Planner& planner, const hlo::Instruction& op, const Terms& operands) {
  if (operands[0]->is_flushed) return {operands[0]};
  return {planner.apply("stablehlo.subtract", operands, planner.result_of(op).dtype)};
}

const auto& own_rules() {
  static const auto* table = new std::unordered_map<std::string_view, Rule*>{
      {"instep.seal", seal},
      {"stablehlo.constant", constant},
      {"stablehlo.convert", convert},
      {"stablehlo.iota", rules::iota},
      {"stablehlo.reshape", rules::reshape},
      {"stablehlo.transpose", rules::transpose},
      {"stablehlo.reverse", rules::reverse},
      {"stablehlo.broadcast_in_dim", rules::broadcast},
      {"stablehlo.bitcast_convert", rules::bitcast},
      {"stablehlo.slice", rules::slice},
      {"stablehlo.dynamic_slice", rules::dynamic_slice},
      {"stablehlo.dynamic_update_slice", rules::dynamic_update_slice},
      {"stablehlo.concatenate", rules::concatenate},
      {"stablehlo.pad", rules::pad},
      {"stablehlo.reduce", rules::reduce},
      {"stablehlo.reduce_window", rules::reduce_window},
      {"stablehlo.gather", rules::gather},
      {"stablehlo.scatter", rules::scatter},
      {"stablehlo.sort", rules::sort},
      {"stablehlo.custom_call", rules::custom_call},
      {"stablehlo.while", rules::while_loop}};
  return *table;
}

}  // namespace

Rule* rule_for(std::string_view op) {
  const auto found = own_rules().find(op);
  return found == own_rules().end() ? elementwise : found->second;
}

bool has_own_rule(std::string_view op) { return own_rules().contains(op); }

bool rounds(std::string_view op) {
  return op == "stablehlo.add" || op == "stablehlo.subtract" || op == "stablehlo.multiply" ||
         op == "stablehlo.divide" || op == "stablehlo.sqrt";
}

std::string_view lone_op_of(const hlo::Block& region) {
  const bool is_lone =
      region.instructions.size() == 1 && region.instructions[0].operands == region.arguments;
  return is_lone ? region.instructions[0].name : "";
}

bool replaces(const hlo::Block& region) { return region.results[0] == region.arguments[1]; }

}  // namespace instep::interpreter
