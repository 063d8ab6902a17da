#include "instep/collective/tiling.h"

#include <algorithm>

namespace instep::collective {

Group first_tile(Group group) {
  const int64_t lowest = std::ranges::min(group);
  for (int64_t& member : group) member -= lowest;
  return group;
}

Group places_in(const Group& party, Group group) {
  for (int64_t& member : group) {
    const auto found = std::ranges::lower_bound(party, member);
    if (found == party.end() || *found != member) return {};
    member = found - party.begin();
  }
  return group;
}

Group party_for(const Group& group, const Group& team) {
  const Group places = places_in(team, group);
  if (!places.empty() && tile(places, std::ssize(team))) return team;
  Group members = group;
  std::ranges::sort(members);
  return members;
}

std::optional<std::vector<Group>> tile(const Group& group, int64_t replicas) {
  const Group pattern = first_tile(group);
  std::vector<Group> groups;
  std::vector<bool> is_covered(replicas);
  for (int64_t lowest = 0; lowest < replicas; ++lowest) {
    if (is_covered[lowest]) continue;
    for (int64_t& member : groups.emplace_back(pattern)) {
      member += lowest;
      if (member >= replicas || is_covered[member]) return std::nullopt;
      is_covered[member] = true;
    }
  }
  if (std::ranges::find(groups, group) == groups.end()) return std::nullopt;
  return groups;
}

}  // namespace instep::collective
