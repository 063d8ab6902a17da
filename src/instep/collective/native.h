#pragma once

#include "instep/collective/collective.h"
#include "instep/hlo/builder.h"

namespace instep::collective {

// Whether StableHLO can express it on a client with that many devices. Its groups must be of one
// size and cover all devices, and it has no messages between pairs.
bool has_native_form(const Collective& collective, int64_t devices);

// The collective as StableHLO's own ops, for the device with that ordinal.
hlo::Value native_collective(const Collective& collective, hlo::Value x, int64_t ordinal,
                             int64_t devices);

}  // namespace instep::collective
