#include "instep/graph/fragment.h"

#include <algorithm>
#include <mutex>
#include <unordered_map>

#include "instep/base/key.h"

namespace instep::graph {

size_t Fragment::array_count() const {
  return std::ranges::count(parameters, Parameter::Kind::kArray, &Parameter::kind);
}

FragmentPtr intern(Fragment fragment) {
  static std::mutex mutex;
  static auto* known = new std::unordered_map<std::string, std::weak_ptr<const Fragment>>;
  static int64_t last_id = 0;

  std::string identity =
      fragment.op + static_cast<char>(fragment.runner) + fragment.function.identity();
  for (const Parameter& parameter : fragment.parameters) {
    identity += static_cast<char>(parameter.kind);
  }
  for (const Check& check : fragment.checks) identity += check.complaint;
  if (fragment.meeting) identity += fragment.meeting->description;
  if (const auto& [sharding, kind, mesh] = fragment.mark; sharding) {
    identity += text(sharding->digest(), static_cast<int>(kind), mesh ? mesh->syntax : "",
                     fragment.results[0]);
  }
  fragment.digest = stable_hash(fragment.meeting ? fragment.meeting->description : identity);

  const std::scoped_lock lock(mutex);
  std::weak_ptr<const Fragment>& entry = (*known)[std::move(identity)];
  if (FragmentPtr found = entry.lock()) return found;
  fragment.id = ++last_id;
  auto made = std::make_shared<const Fragment>(std::move(fragment));
  entry = made;
  constexpr int64_t kSweepEvery = 4096;
  if (last_id % kSweepEvery == 0) {
    std::erase_if(*known, [](const auto& each) { return each.second.expired(); });
  }
  return made;
}

}  // namespace instep::graph
