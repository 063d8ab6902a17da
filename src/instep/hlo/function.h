#pragma once

// A function as data. syntax.h spells it for compilers, and the interpreter runs it as it is.

#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "instep/hlo/type.h"

namespace instep::hlo {

using Attribute = std::variant<int64_t, double, std::vector<int64_t>, std::string>;
using Attributes = std::vector<std::pair<std::string, Attribute>>;

// For an op that only compilers run: all that goes between its braces.
inline Attributes verbatim(std::string syntax) { return {{"", std::move(syntax)}}; }

// How much of its float32 operands a product keeps. On a TPU: 1, 3 or 6 bfloat16 passes. On a GPU:
// TF32 for the first two. The CPU keeps all.
enum class Precision : uint8_t { kDefault, kHigh, kHighest };

struct Block;

// Values are known by number.
struct Instruction {
  const Attribute& attribute(std::string_view key) const;
  int64_t integer(std::string_view key) const { return std::get<int64_t>(attribute(key)); }
  const Shape& list(std::string_view key) const { return std::get<Shape>(attribute(key)); }
  const std::string& words(std::string_view key) const {
    return std::get<std::string>(attribute(key));
  }

  // A literal, such as "stablehlo.add".
  std::string_view name;
  std::vector<int> operands;
  std::vector<int> results;
  Attributes attributes;
  std::vector<Block> regions;
  // For estimates alone: a product's multiplications and their precision, or a loop's usual turns.
  int64_t weight = 0;
  Precision precision = Precision::kDefault;
  // For a kernel's call, how it may be divided among devices. See division.h.
  std::string rule;
};

// It uses its arguments, and nothing from outside.
struct Block {
  std::vector<int> arguments;
  std::vector<Instruction> instructions;
  std::vector<int> results;
};

// What passes need to know of a function's ops.
struct Traits {
  bool has_custom_call = false;
  // One that takes over an operand's memory.
  bool has_call_in_place = false;
};

struct Function {
  // Equal for two functions only if their text is, and far quicker to make.
  std::string identity() const;

  // Of each value.
  std::vector<Type> types;
  Block body;
  // The parameters that the results depend on, as indices in the order of their making. The
  // function takes these alone.
  std::vector<int> used_parameters;
  Traits traits;
};

}  // namespace instep::hlo
