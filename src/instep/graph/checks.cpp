#include "instep/graph/checks.h"

#include <algorithm>
#include <sstream>

#include <c10/util/Exception.h>

namespace instep::graph {
namespace {

constexpr std::string_view kFailedCheck = "Failed check ";

// The place of the call that holds a check, and the check.
std::pair<size_t, const Check&> find_check(const Program& program, int64_t number) {
  for (size_t call = 0;; ++call) {
    const std::vector<Check>& checks = program.calls.at(call)->checks;
    if (number < std::ssize(checks)) return {call, checks[number]};
    number -= std::ssize(checks);
  }
}

}  // namespace

std::optional<FailedCheck> FailedCheck::first_among(std::span<const int64_t> verdicts) {
  const auto found = std::ranges::find_if(verdicts, [](int64_t x) { return x != Check::kPassed; });
  if (found == verdicts.end()) return std::nullopt;
  return FailedCheck{.number = found - verdicts.begin(), .index = *found};
}

std::string FailedCheck::words() const { return text(kFailedCheck, number, " ", index); }

std::optional<FailedCheck> FailedCheck::named_in(std::string_view words) {
  const size_t start = words.find(kFailedCheck);
  if (start == std::string_view::npos) return std::nullopt;
  std::istringstream numbers{std::string(words.substr(start + kFailedCheck.size()))};
  FailedCheck failed{};
  if (numbers >> failed.number >> failed.index) return failed;
  return std::nullopt;
}

size_t FailedCheck::call_in(const Program& program) const {
  return find_check(program, number).first;
}

std::exception_ptr FailedCheck::error_in(const Program& program) const {
  constexpr const char* kAftermath =
      " The device found that after the call, so all that the step wrote from there on raises when "
      "it is used. If that is the weights, load a checkpoint.";
  const auto [call, check] = find_check(program, number);
  const std::string place = text(program.calls[call]->op, " at ", *program.line_near(call), ": ");
  try {
    TORCH_CHECK(check.is_about_index, place, check.complaint, kAftermath);
    TORCH_CHECK_INDEX(false, place, "index ", index, " ", check.complaint, kAftermath);
  } catch (const c10::Error&) {
    return std::current_exception();
  }
}

void fail_outputs(const Step& step, size_t first_call, const std::exception_ptr& failure) {
  const Program& program = *step.program;
  auto first_array = std::ssize(program.inputs);
  for (size_t call = 0; call < first_call; ++call) {
    first_array += std::ssize(program.calls[call]->results);
  }
  for (size_t i = 0; i < step.outputs.size(); ++i) {
    if (program.outputs[i].array >= first_array) step.outputs[i]->fail(failure);
  }
}

}  // namespace instep::graph
