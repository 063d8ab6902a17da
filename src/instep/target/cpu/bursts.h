#pragma once

#include <chrono>

#include "instep/graph/program.h"

namespace instep::target {

// The host and the device share caches, and a step that is recorded just after one has run takes
// three times as long as one that follows another recording. So brief steps are recorded in bursts.
//
// These limits bound how late an error is seen, and the memory that waiting steps hold.
inline bool suits_bursts(const graph::Program& program, std::chrono::steady_clock::duration took) {
  constexpr std::chrono::milliseconds kLongestRun(20);
  constexpr int64_t kMostInputBytes = int64_t{8} << 20U;
  int64_t bytes = 0;
  for (const hlo::Type& input : program.inputs) bytes += input.bytes();
  return took <= kLongestRun && bytes <= kMostInputBytes;
}

}  // namespace instep::target
