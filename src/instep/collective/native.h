#pragma once

#include "instep/collective/collective.h"
#include "instep/hlo/collectives.h"

namespace instep::collective {

// The groups in which StableHLO would run it on that many devices, if it can. Those must be of one
// size and cover all devices, and it has no messages between pairs. In lockstep, the devices are
// its party's, and each group runs it.
std::optional<hlo::DeviceGroups> native_groups(const Collective& collective, int64_t devices);

// The collective as StableHLO's own ops. The rank is a value, so all ranks have the same text.
hlo::Value native_collective(const Collective& collective, hlo::Value x, hlo::Value rank,
                             const hlo::DeviceGroups& groups);

}  // namespace instep::collective
