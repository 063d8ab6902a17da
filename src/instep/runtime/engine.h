#pragma once

#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <unordered_map>

#include "instep/runtime/compiled.h"
#include "instep/runtime/partitioner.h"
#include "instep/target/target.h"

namespace instep::runtime {

// What holds arrays and runs programs, and the programs that it has met. Replicas that are threads
// share one, and each has a place on it.
class Engine {
 public:
  struct Lookup {
    std::shared_ptr<Compiled> compiled;
    bool is_new;
  };

  // In bytes, beside what is on the device already.
  struct Shortage {
    int64_t needed;
    int64_t available;
  };

  struct Run {
    // Its checks' verdicts.
    std::vector<int64_t> finish() { return wait ? wait(true) : std::move(verdicts); }

    // These are there if the step has ended. Otherwise `wait` gives them, which costs a read.
    std::vector<int64_t> verdicts;
    std::function<std::vector<int64_t>(bool wants_verdicts)> wait;
  };

  // A step that needs less is not worth asking about.
  static constexpr int64_t kLargeStepBytes = int64_t{256} << 20U;

  explicit Engine(const target::Target& target) : target_(target) {}
  virtual ~Engine() = default;

  // Quick: it makes no text and compiles nothing.
  Lookup look_up(const graph::Program& program);
  // Makes the program ready to run, unless that has been done. Returns how many executables that
  // took.
  int64_t build(Compiled& compiled, const graph::Program& program);

  const target::Target& target() const { return target_; }
  // One step runs while the next waits, so the device is never idle. Pacer allows more in bursts.
  virtual uint64_t steps_in_flight() const { return 2; }

  // `data` is row-major, and free again on return.
  virtual std::shared_ptr<graph::Outcome> upload(int place, const hlo::Type& type,
                                                 const void* data) = 0;
  // Copies bytes [offset, offset + size) of a value that has been computed.
  virtual void read(const graph::Value& value, size_t offset, std::span<std::byte> destination) = 0;
  virtual void copy(int place, const hlo::Type& type, const graph::Outcome& from,
                    graph::Outcome& to) = 0;
  // For a step that is built or interpreted. Nothing unless it is known not to fit.
  virtual std::optional<Shortage> shortage_for(int /*place*/, const graph::Step& /*step*/) const {
    return {};
  }
  // Runs such a step, and fills in those of its outputs that something else still holds. An
  // accelerator may still be at it on return, though later steps can take those outputs.
  virtual Run run(int place, const graph::Step& step) = 0;

  // The rest is for SPMD.
  // Gives a step its partitioned program, and all its inputs and outputs their shardings.
  void partition(graph::Step& step);
  // Empty in any other mode.
  std::vector<Partitioner::Record> partitioned_programs();
  // Those of such a program, if it has been built, each with the call that it serves, or else
  // the number of calls.
  std::vector<std::pair<size_t, pjrt::OptimizedProgram::Collective>> added_collectives(
      const graph::Program& program);
  // Moves an upload that has no sharding yet to the devices.
  virtual void divide(graph::Outcome& upload, const hlo::Type& type, const hlo::Sharding* sharding);
  // These two have a row-major part, with its padding, for each place.
  virtual std::shared_ptr<graph::Outcome> upload_parts(const hlo::Type& type,
                                                       const hlo::Sharding* sharding,
                                                       std::span<const void* const> parts);
  virtual void read_part(const graph::Value& value, int place, std::span<std::byte> destination);

 protected:
  // Before its first program.
  void partition_among(int devices, int hosts, graph::Oracle oracle);

 private:
  virtual std::optional<pjrt::Executable> compile(const graph::Program& program) = 0;

  target::Target target_;
  std::unique_ptr<Partitioner> partitioner_;
  std::mutex mutex_;
  using Recent = std::list<std::pair<const Key*, std::shared_ptr<Compiled>>>;
  Recent recent_;  // The latest to be used comes first.
  std::unordered_map<Key, Recent::iterator, KeyHash> places_;
};

}  // namespace instep::runtime
