#pragma once

#include <string>

#include "instep/graph/fragment.h"
#include "instep/interpreter/routine.h"

namespace instep::interpreter {

// A step must give the same bits whether it is compiled or interpreted. So XLA gets only ops whose
// bits IEEE 754 or integer arithmetic decides. An op with exp or a sum of floats is interpreted
// even in a compiled program.
graph::Runner runner_for(const hlo::Function& function);

// Planned at its first use.
const Routine& routine_of(const graph::Fragment& fragment);

// What a compiled program holds for a fragment: its function, or a call of the interpreter.
std::string definition_for(const graph::FragmentPtr& fragment);
// For such a call.
const Routine& routine_named(int64_t name);

}  // namespace instep::interpreter
