#pragma once

#include "instep/graph/trace.h"

namespace instep::graph {

// Whether INSTEP_DUMP names a folder. Every op then needs its line.
bool is_dumping();

// Writes the step's program to that folder, if there is one.
void dump(const Step& step);

}  // namespace instep::graph
