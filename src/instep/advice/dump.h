#pragma once

#include "instep/target/target.h"

namespace instep::advice {

// Whether INSTEP_DUMP names a folder. Every op then needs its line.
bool is_dumping();

// Writes the program to that folder, if there is one.
void dump(const graph::Program& program, const target::Target& target);

}  // namespace instep::advice
