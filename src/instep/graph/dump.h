#pragma once

#include "instep/graph/program.h"

namespace instep::graph {

// Whether INSTEP_DUMP names a folder. Every op then needs its line.
bool is_dumping();

// Writes the program to that folder, if there is one.
void dump(const Program& program);

}  // namespace instep::graph
