#pragma once

// Along which dimensions an op can be done in parts. An op without a rule joins its operands.

#include <optional>
#include <span>
#include <string>

#include <ATen/core/dispatch/Dispatcher.h>

#include "instep/collective/collective.h"

namespace instep::parallel {

// A tensor's dimensions have labels, counted from its last, as in einsum. Those that share a label
// are divided together, and a result that lacks the label is reduced over the ranks. A capital
// label may be broadcast. A dimension with kIndivisible, or with no label, cannot be divided.
struct Rule {
  static constexpr char kIndivisible = '_';

  // How the sizes of the dimensions that share a label relate.
  enum class Sizes : uint8_t {
    kEqual,
    // They are laid end to end.
    kSummed,
    // Several indices of one go with each index of another, as query heads do with a key's.
    kGrouped,
  };

  // By place in the schema. The last stands for those after it too.
  std::vector<std::string> arguments;
  std::vector<std::string> results;
  Sizes sizes = Sizes::kEqual;
  collective::Reduce reduce = collective::Reduce::kSum;
  bool is_pointwise = false;
};

std::optional<Rule> rule_for(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments);

}  // namespace instep::parallel
