#include "instep/hlo/builder.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace instep::hlo {
namespace {

std::string name_of(Value value) { return "%v" + std::to_string(value.id()); }

std::string names_of(const Values& values) { return join(values, ", ", name_of); }

std::string declarations_of(const Values& values) {
  return join(values, ", ", [](Value value) { return text(name_of(value), ": ", value.type()); });
}

std::vector<int> ids_of(const Values& values) {
  std::vector<int> ids;
  ids.reserve(values.size());
  for (const Value value : values) ids.push_back(value.id());
  return ids;
}

Traits traits_of(std::string_view op) {
  return {.has_custom_call = op == "stablehlo.custom_call",
          .has_approximation = op.starts_with("chlo.erf") || op == "stablehlo.tan"};
}

}  // namespace

const Type& Value::type() const {
  require(builder_ != nullptr, "an operand is missing");
  return builder_->types_[id_];
}

std::vector<Type> types_of(const Values& values) {
  std::vector<Type> types;
  types.reserve(values.size());
  for (const Value value : values) types.push_back(value.type());
  return types;
}

Value Builder::fresh(Type type) {
  require(std::ranges::all_of(type.shape, [](int64_t size) { return size >= 0; }),
          "a negative size in [", join(type.shape), "]");
  types_.push_back(std::move(type));
  return {*this, static_cast<int>(types_.size()) - 1};
}

Value Builder::parameter(Type type) { return parameters_.emplace_back(fresh(std::move(type))); }

std::string Builder::precision_attribute(DType operands) const {
  if (precision_ == Precision::kDefault || !is_float(operands) || byte_size(operands) < 4)
    return "";
  const bool is_high = precision_ == Precision::kHigh && operands == DType::kF32;
  const std::string each = text("#stablehlo<precision ", is_high ? "HIGH" : "HIGHEST", ">");
  return text(", precision_config = [", each, ", ", each, "]");
}

Values Builder::emit(std::string_view name, const Values& operands,
                     const std::vector<Type>& results, const std::string& attributes,
                     const std::vector<std::string>& regions) {
  Values values;
  for (const Type& type : results) values.push_back(fresh(type));
  std::string line = text("  ", names_of(values), " = \"", name, "\"(", names_of(operands), ")");
  if (!regions.empty()) line += " (" + join(regions) + ")";
  if (!attributes.empty()) line += " {" + attributes + "}";
  line += text(" : (", join(types_of(operands)), ") -> (", join(results), ")\n");
  Traits traits = traits_of(name);
  if (!regions.empty()) traits |= std::exchange(region_traits_, {});
  instructions_.push_back({.operands = ids_of(operands),
                           .results = ids_of(values),
                           .text = std::move(line),
                           .traits = traits});
  return values;
}

std::string Builder::region(const std::vector<Type>& arguments, const Body& body) {
  std::vector<Instruction> outer = std::exchange(instructions_, {});
  const Traits earlier = std::exchange(region_traits_, {});
  Values values;
  for (const Type& type : arguments) values.push_back(fresh(type));
  const Values results = body(values);
  const std::vector<Instruction> inner = std::exchange(instructions_, std::move(outer));
  region_traits_ = earlier;
  std::vector<bool> used;
  return text("{\n^bb0(", declarations_of(values), "):\n",
              print(inner, results, "stablehlo.return", used, region_traits_), "}");
}

Function Builder::finish(const Values& results) const {
  std::vector<bool> used;
  Function function;
  const std::string body = print(instructions_, results, "func.return", used, function.traits);
  Values parameters;
  for (int i = 0; i < std::ssize(parameters_); ++i) {
    if (!used[parameters_[i].id()]) continue;
    function.used_parameters.push_back(i);
    parameters.push_back(parameters_[i]);
  }
  function.definition = text("(", declarations_of(parameters), ") -> (", join(types_of(results)),
                             ") {\n", body, "}\n");
  return function;
}

std::string Builder::print(const std::vector<Instruction>& instructions, const Values& results,
                           std::string_view terminator, std::vector<bool>& used,
                           Traits& traits) const {
  used.assign(types_.size(), false);
  for (const Value result : results) used[result.id()] = true;
  std::vector<const Instruction*> needed;
  for (const Instruction& instruction : std::views::reverse(instructions)) {
    if (std::ranges::none_of(instruction.results, [&](int id) { return used[id]; })) continue;
    for (const int id : instruction.operands) used[id] = true;
    traits |= instruction.traits;
    needed.push_back(&instruction);
  }
  std::string body;
  for (const Instruction* instruction : std::views::reverse(needed)) body += instruction->text;
  return body + text("  \"", terminator, "\"(", names_of(results), ") : (", join(types_of(results)),
                     ") -> ()\n");
}

std::string i64_attribute(int64_t value) { return text(value, " : i64"); }

std::string array_attribute(std::span<const int64_t> values) {
  return values.empty() ? "array<i64>" : text("array<i64: ", join(values), ">");
}

std::string matrix_attribute(std::span<const int64_t> values, int64_t columns) {
  std::vector<std::string> rows;
  for (int64_t start = 0; start < std::ssize(values); start += columns) {
    rows.push_back(text("[", join(values.subspan(start, columns)), "]"));
  }
  return text("dense<", rows.empty() ? "" : "[" + join(rows) + "]", "> : tensor<", rows.size(), "x",
              columns, "xi64>");
}

}  // namespace instep::hlo
