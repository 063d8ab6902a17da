#pragma once

#include <functional>

#include "instep/collective/collective.h"

namespace instep::collective {

// Runs a collective of CPU tensors, when called on the stream.
using RunOnStream = std::function<Tensors(const Collective&, const Tensors&)>;

// In a rehearsal, tells the engine how to carry out this collective on data from the host.
void teach_rehearsal(const Collective& collective, const Tensors& inputs, RunOnStream run);

}  // namespace instep::collective
