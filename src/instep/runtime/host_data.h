#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "instep/runtime/plugin_engine.h"

namespace instep::runtime {

// Follows small data from the host through a rehearsed step, since scripts branch on lengths and
// objects that replicas tell each other. It does collectives, copies and integer ops, and no more.
class HostData {
 public:
  using Bytes = std::vector<std::byte>;
  // Null if it is not known.
  using Array = std::shared_ptr<const Bytes>;
  using Arrays = std::vector<Array>;
  // Carries out a collective. It gives nothing unless all members know all their inputs.
  using Meet = std::function<Arrays(const Arrays&)>;

  explicit HostData(Platform cpu) : cpu_(std::move(cpu)) {}

  // For the meetings of that description.
  void learn(const std::string& description, const Meet& meet);
  // Extends a step's inputs to all its arrays. All replicas call it together for a joint step.
  void follow(const graph::Step& step, Arrays& arrays);

 private:
  Arrays meet(const graph::Meeting& meeting, const Arrays& operands);
  Arrays compute(const graph::FragmentPtr& call, const Arrays& operands, graph::Step step);

  Platform cpu_;
  // Started at the first need.
  std::optional<PluginEngine> engine_;
  std::mutex mutex_;
  std::map<std::string, Meet> meetings_;
};

}  // namespace instep::runtime
