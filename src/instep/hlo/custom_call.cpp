#include "instep/hlo/custom_call.h"

namespace instep::hlo {

Values CustomCall::emit(Builder& builder) const {
  Shape sources(results.size(), -1);
  for (const auto& [result, operand] : in_place) {
    require(results.at(result) == operands.at(operand).type(), target, " cannot work in place");
    sources[result] = operand;
  }
  Attributes all{
      {"target", target}, {"has_side_effect", int64_t{has_side_effect}}, {"in_place", sources}};
  all.insert(all.end(), attributes.begin(), attributes.end());
  return builder.emit("stablehlo.custom_call", operands, results, std::move(all));
}

std::span<const Attributes::value_type> CustomCall::settings_of(const Instruction& call) {
  return std::span(call.attributes).subspan(3);
}

}  // namespace instep::hlo
