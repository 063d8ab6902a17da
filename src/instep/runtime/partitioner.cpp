#include "instep/runtime/partitioner.h"

#include <algorithm>

#include "instep/graph/partition.h"

namespace instep::runtime {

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
    graph::Program made = partitioned(*program, propagate(*program, inputs, devices_, oracle_));
    // Where every array is whole, each host can run it alone.
    made.is_joint = hosts_ > 1 && made.is_divided();
    if (made.is_joint) made.hosts = hlo::dim_range(0, hosts_);
    found = variants.insert(found, {std::make_shared<const graph::Program>(std::move(made))});
    for (const hlo::Sharding* each : inputs) found->was_free.push_back(each == nullptr);
  }
  ++found->runs;
  if (program->check_count == 0 || found->program->lines == program->lines) return found->program;
  // A failed check must name this step's line. The report keeps the first step's, which are fuller.
  graph::Program own = *found->program;
  for (size_t i = 0; i < own.lines.size(); ++i) {
    if (program->lines[i]) own.lines[i] = program->lines[i];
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
