#pragma once

// What becomes of a step in which a check has failed.

#include <exception>
#include <optional>
#include <span>
#include <string_view>

#include "instep/graph/step.h"

namespace instep::graph {

struct FailedCheck {
  // Among all the checks of its program.
  int64_t number;
  int64_t index;

  static std::optional<FailedCheck> first_among(std::span<const int64_t> verdicts);
  // A guard can stop a program only with words.
  std::string words() const;
  static std::optional<FailedCheck> named_in(std::string_view words);

  // The place of its call in the program.
  size_t call_in(const Program& program) const;
  std::exception_ptr error_in(const Program& program) const;
};

// Marks the outputs of that call and of those after it, which eager PyTorch would not have reached.
void fail_outputs(const Step& step, size_t first_call, const std::exception_ptr& failure);

}  // namespace instep::graph
