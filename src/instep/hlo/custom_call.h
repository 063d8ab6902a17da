#pragma once

#include <map>
#include <span>

#include "instep/hlo/builder.h"

namespace instep::hlo {

// A call of an FFI handler.
struct CustomCall {
  std::string target;
  Values operands;
  std::vector<Type> results;
  std::map<std::string, Attribute> attributes;
  // From the index of a result to that of the operand whose memory it takes over.
  std::map<int, int> in_place;
  bool has_side_effect = false;

  Values emit(Builder& builder) const;
  // The `attributes` of one that has been emitted.
  static std::span<const Attributes::value_type> settings_of(const Instruction& call);
};

// A call that XLA itself has for a vendor's library. The operands are row-major. Each result has
// its dimensions in memory in the order given.
Values vendor_call(std::string target, std::string configuration, const Values& operands,
                   const std::vector<Type>& results, const std::vector<Dims>& orders);

}  // namespace instep::hlo
