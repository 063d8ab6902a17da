#include "instep/hlo/custom_call.h"

#include "instep/hlo/syntax.h"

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

Values vendor_call(std::string target, std::string configuration, const Values& operands,
                   const std::vector<Type>& results, const std::vector<Dims>& orders) {
  const auto row_major = [](Value x) { return layout_attribute(dim_range(0, x.rank())); };
  Attributes attributes =
      verbatim(text("api_version = 2 : i32, operand_layouts = [", join(operands, ", ", row_major),
                    "], result_layouts = [", join(orders, ", ", layout_attribute), "]"));
  attributes.emplace_back("call_target_name", std::move(target));
  attributes.emplace_back("backend_config", std::move(configuration));
  return operands.at(0).builder().emit("instep.vendor_call", operands, results,
                                       std::move(attributes));
}

}  // namespace instep::hlo
