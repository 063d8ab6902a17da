#pragma once

#include "instep/collective/collective.h"

namespace instep::collective {

// Records a collective on device tensors as an effect of the step. A program has one party, so
// one that is not the team's, or `stands_apart`, gets a program of its own.
Tensors record(const Collective& collective, const Tensors& inputs, const Replica& replica,
               bool stands_apart = false);

}  // namespace instep::collective
