#pragma once

#include "instep/collective/collective.h"

namespace instep::collective {

// Records a collective on device tensors as an effect of the step.
Tensors record(const Collective& collective, const Tensors& inputs, const Replica& replica);

}  // namespace instep::collective
