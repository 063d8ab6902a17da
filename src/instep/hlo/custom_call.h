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

}  // namespace instep::hlo
