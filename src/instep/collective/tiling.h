#pragma once

#include <optional>

#include "instep/collective/replica.h"

namespace instep::collective {

// The groups that are `group` shifted, if they cover so many replicas with each replica in one and
// `group` is among them. The groups of a mesh's axis are such, so each member can tell all from its
// own.
std::optional<std::vector<Group>> tile(const Group& group, int64_t replicas);

// The place of each member in `party`, which is in rising order. Nothing if one is not there.
Group places_in(const Group& party, Group group);

// Who launches a collective of `group` together: the team, if shifts of the group cover it, or else
// the members alone.
Group party_for(const Group& group, const Group& team);

// Shifted to start at replica 0.
Group first_tile(Group group);

}  // namespace instep::collective
