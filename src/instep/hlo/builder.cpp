#include "instep/hlo/builder.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace instep::hlo {
namespace {

std::vector<int> ids_of(const Values& values) {
  std::vector<int> ids;
  ids.reserve(values.size());
  for (const Value value : values) ids.push_back(value.id());
  return ids;
}

void add_traits(const Block& block, Traits& traits) {
  for (const Instruction& instruction : block.instructions) {
    for (const Block& region : instruction.regions) add_traits(region, traits);
    if (instruction.name != "stablehlo.custom_call") continue;
    traits.has_custom_call = true;
    traits.has_call_in_place |= std::ranges::max(instruction.list("in_place")) >= 0;
  }
}

void renumber(Instruction& instruction, const std::vector<int>& ids) {
  const auto apply = [&](std::vector<int>& values) {
    for (int& value : values) value = ids[value];
  };
  apply(instruction.operands);
  apply(instruction.results);
  for (Block& region : instruction.regions) {
    apply(region.arguments);
    apply(region.results);
    for (Instruction& inner : region.instructions) renumber(inner, ids);
  }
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
          "a negative size in ", type);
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
                     const std::vector<Type>& results, Attributes attributes,
                     std::vector<Block> regions) {
  Values values;
  for (const Type& type : results) values.push_back(fresh(type));
  instructions_.push_back({.name = name,
                           .operands = ids_of(operands),
                           .results = ids_of(values),
                           .attributes = std::move(attributes),
                           .regions = std::move(regions)});
  return values;
}

void Builder::weigh(int64_t weight) {
  instructions_.back().weight = weight;
  instructions_.back().precision = precision_;
}

Values Builder::include(const Function& function, const Values& arguments, const Replace& replace) {
  std::vector<int> ids;
  for (const Type& type : function.types) ids.push_back(fresh(type).id());
  const auto bind = [&](const std::vector<int>& own, const Values& values) {
    for (size_t i = 0; i < own.size(); ++i) ids[own[i]] = values.at(i).id();
  };
  const auto values_of = [&](const std::vector<int>& own) {
    Values values;
    for (const int id : own) values.emplace_back(*this, ids[id]);
    return values;
  };
  bind(function.body.arguments, arguments);
  for (const Instruction& op : function.body.instructions) {
    Instruction own = op;
    renumber(own, ids);
    if (op.rule.empty()) {
      instructions_.push_back(std::move(own));
    } else {
      bind(op.results, replace(own, values_of(op.operands), types_of(values_of(op.results))));
    }
  }
  return values_of(function.body.results);
}

Block Builder::region(const std::vector<Type>& arguments, const Body& body) {
  std::vector<Instruction> outer = std::exchange(instructions_, {});
  Values values;
  for (const Type& type : arguments) values.push_back(fresh(type));
  ++region_depth_;
  const Values results = body(values);
  --region_depth_;
  std::vector<bool> used;
  Block block = block_of(std::exchange(instructions_, std::move(outer)), results, used);
  block.arguments = ids_of(values);
  return block;
}

Function Builder::finish(const Values& results) const {
  std::vector<bool> used;
  Function function{.types = {types_.begin(), types_.end()},
                    .body = block_of(instructions_, results, used)};
  for (int i = 0; i < std::ssize(parameters_); ++i) {
    if (!used[parameters_[i].id()]) continue;
    function.used_parameters.push_back(i);
    function.body.arguments.push_back(parameters_[i].id());
  }
  add_traits(function.body, function.traits);
  return function;
}

Block Builder::block_of(const std::vector<Instruction>& instructions, const Values& results,
                        std::vector<bool>& used) const {
  used.assign(types_.size(), false);
  for (const Value result : results) used[result.id()] = true;
  Block block{.results = ids_of(results)};
  for (const Instruction& instruction : std::views::reverse(instructions)) {
    const auto is_used = [&](int id) { return used[id]; };
    if (!instruction.results.empty() && std::ranges::none_of(instruction.results, is_used))
      continue;
    for (const int id : instruction.operands) used[id] = true;
    block.instructions.push_back(instruction);
  }
  std::ranges::reverse(block.instructions);
  return block;
}

}  // namespace instep::hlo
