#pragma once

#include <cstdint>
#include <functional>

namespace instep {

// The least work that repays waking a thread.
constexpr int64_t kMultiplicationsForAThread = 1 << 20;
constexpr int64_t kElementsForAThread = 1 << 15;

using Work = std::function<void(int64_t begin, int64_t end)>;
// Splits [0, count) into at most one range for each core, none shorter than `grain`.
using ParallelFor = std::function<void(int64_t count, int64_t grain, const Work& work)>;

}  // namespace instep
