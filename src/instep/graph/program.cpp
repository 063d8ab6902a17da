#include "instep/graph/program.h"

#include <algorithm>

namespace instep::graph {

size_t number_buffer_of(hlo::DType dtype) {
  return std::ranges::find(kNumberDTypes, dtype) - kNumberDTypes.begin();
}

void Program::add(FragmentPtr call, Line line) {
  if (call->has_effect) shared_check_count = check_count;
  check_count += call->checks.size();
  has_effects |= call->has_effect;
  is_joint |= call->meeting.has_value();
  calls.push_back(std::move(call));
  lines.push_back(line);
}

std::span<const int64_t> Program::party() const {
  for (size_t i = 0; is_joint && i < calls.size(); ++i) {
    if (const auto& meeting = calls[i]->meeting) return meeting->party;
  }
  return hosts;
}

Line Program::line_near(size_t call) const {
  for (size_t i = call + 1; i-- > 0;) {
    if (lines[i]) return lines[i];
  }
  return unknown_line();
}

size_t Program::update_start() const {
  constexpr size_t kShortestUpdate = 256;
  return calls.size() - backward_end >= kShortestUpdate ? backward_end : 0;
}

Key Program::fingerprint() const {
  Key key{std::ssize(inputs), std::ssize(calls)};
  key.reserve(2 + calls.size() + wiring.size() + 2 * outputs.size() + 1);
  for (const FragmentPtr& call : calls) key.push_back(call->id);
  key.insert(key.end(), wiring.begin(), wiring.end());
  for (const Output& output : outputs) key.insert(key.end(), {output.array, output.donor});
  key.push_back(static_cast<int64_t>(update_start()));
  if (shardings.empty()) return key;
  // Those of the other arrays are part of their fragments.
  for (size_t i = 0; i < inputs.size(); ++i)
    key.push_back(static_cast<int64_t>(shardings[i]->digest()));
  key.insert(key.end(), devices.begin(), devices.end());
  key.push_back(std::ssize(hosts));
  return key;
}

uint64_t Program::digest() const {
  Key key = fingerprint();
  for (size_t i = 0; i < calls.size(); ++i) key[2 + i] = static_cast<int64_t>(calls[i]->digest);
  return KeyHash()(key);
}

}  // namespace instep::graph
