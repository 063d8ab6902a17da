#pragma once

#include "instep/graph/program.h"

namespace instep::target {

// XLA's CPU compiler has two kinds of emitters for loops. The newer ones take three times as long
// for a loop, and 130 MB more. But they compile a loop that repeats only once, unless it takes
// numbers. And where a loop overwrites its operand, the older ones' code takes its scalar path.
bool suits_newer_emitters(const graph::Program& program);

}  // namespace instep::target
