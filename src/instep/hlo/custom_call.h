#pragma once

#include <map>
#include <variant>

#include "instep/hlo/builder.h"

namespace instep::hlo {

// A call of an FFI handler.
struct CustomCall {
  using Attribute = std::variant<int64_t, double, std::vector<int64_t>, std::string>;

  std::string target;
  Values operands;
  std::vector<Type> results;
  std::map<std::string, Attribute> attributes;
  // From the index of a result to that of the operand whose memory it takes over.
  std::map<int, int> in_place;
  bool has_side_effect = false;

  Values emit(Builder& builder) const;
};

}  // namespace instep::hlo
