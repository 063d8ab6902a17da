#include "instep/runtime/partitioner.h"

#include <algorithm>

#include "instep/graph/partition.h"
#include "instep/graph/small_gathers.h"

namespace instep::runtime {

graph::Program Partitioner::partitioned(graph::Program program,
                                        const hlo::Shardings& inputs) const {
  graph::Propagation found = propagate(program, inputs, target_.partitions, oracle_);
  if (!target_.merges_gathers) merge_small_gathers(program, found);
  graph::Program made = graph::partitioned(program, found);
  // Where every array is whole, each host can run it alone.
  made.is_joint = target_.hosts > 1 && made.is_divided();
  if (made.is_joint) made.hosts = hlo::dim_range(0, target_.hosts);
  return made;
}

Partitioner::ProgramPtr Partitioner::partition(const ProgramPtr& program,
                                               const hlo::Shardings& inputs) {
  constexpr size_t kMostEntries = 512;
  const std::scoped_lock lock(mutex_);
  if (by_age_.size() > kMostEntries) {
    // A long `generate` must not push out the programs of training.
    const auto older_half = by_age_.begin() + kMostEntries / 2;
    auto oldest = std::find_if(by_age_.begin(), older_half, [&](const Key* key) {
      return std::ranges::all_of(entries_.at(*key).variants,
                                 [](const Record& x) { return x.runs <= 1; });
    });
    if (oldest == older_half) oldest = by_age_.begin();
    entries_.erase(entries_.find(**oldest));
    by_age_.erase(oldest);
  }
  const auto [entry, is_new] = entries_.try_emplace(program->fingerprint(), Entry{program});
  if (is_new) by_age_.push_back(&entry->first);
  std::vector<Record>& variants = entry->second.variants;
  auto found = std::ranges::find_if(variants, [&](const Record& each) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i] ? inputs[i] != each.program->shardings[i] : !each.was_free[i]) return false;
    }
    return true;
  });
  if (found == variants.end()) {
    found = variants.insert(
        found, {std::make_shared<const graph::Program>(partitioned(*program, inputs))});
    for (const hlo::Sharding* each : inputs) found->was_free.push_back(each == nullptr);
  }
  ++found->runs;
  const size_t added = found->program->lines.size() - program->lines.size();
  if (program->check_count == 0 ||
      std::ranges::equal(std::span(found->program->lines).subspan(added), program->lines))
    return found->program;
  // A failed check must name this step's line. The report keeps the first step's, which are fuller.
  graph::Program own = *found->program;
  for (size_t i = 0; i < program->lines.size(); ++i) {
    if (program->lines[i]) own.lines[added + i] = program->lines[i];
  }
  return std::make_shared<const graph::Program>(std::move(own));
}

std::vector<Partitioner::Record> Partitioner::records() {
  const std::scoped_lock lock(mutex_);
  std::vector<Record> all;
  for (const Key* key : by_age_)
    std::ranges::copy(entries_.at(*key).variants, std::back_inserter(all));
  return all;
}

}  // namespace instep::runtime
