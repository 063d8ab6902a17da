#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <span>

#include "instep/graph/trace.h"
#include "instep/runtime/chooser.h"
#include "instep/runtime/engine.h"
#include "instep/runtime/metrics.h"
#include "instep/runtime/pacer.h"
#include "instep/runtime/stream.h"
#include "instep/runtime/timeline.h"

namespace instep::advice {
class Advisor;
}

namespace instep::runtime {

// Speaks with the other replicas about a step that has effects, on the stream.
class Gate {
 public:
  virtual ~Gate() = default;
  enum class Admission : uint8_t {
    // The replicas' steps differ, so each must run in pieces.
    kRefused,
    // Some replica's step has checks that may fail.
    kInDoubt,
    kSure,
  };

  // Unless it refuses, all of its party are about to run this same step, which `build` has been
  // called for. A lone collective is admitted in the end, or this throws.
  virtual Admission admit(const graph::Step& step, const std::function<void()>& build) = 0;
  // After a step in doubt whose checks have passed here. Throws unless they have on its party.
  virtual void confirm(const graph::Step& step) = 0;
  // In place of a step that does not fit. Throws unless its peers refuse theirs too.
  virtual void refuse(const graph::Step& step) = 0;
  // Throws if an admitted program, which has been in an accelerator for that long, may never end.
  virtual void watch(const graph::Program& program,
                     std::chrono::duration<double> running) const = 0;
};

// One device's work: what has been recorded, what is running, and what has gone wrong.
//
// Nothing waits while it holds the recording lock: a wait may need the interpreter's lock, whose
// holder may be about to record.
class Executor {
 public:
  // The right to record.
  class Recording {
   public:
    graph::Trace& trace() { return executor_.trace_; }
    // Ends the step and launches it. Call `Executor::pace` once this is released.
    void launch() { executor_.launch(graph::Ending::kOwnAccord); }
    // How many steps have ended.
    int64_t step_count() const { return executor_.step_count_; }

   private:
    friend class Executor;
    explicit Recording(Executor& executor) : executor_(executor), lock_(executor.mutex_) {}

    Executor& executor_;
    std::unique_lock<std::mutex> lock_;
  };

  // Told that a step with effects failed. Returns the error to report for it.
  using EffectFailureHandler = std::function<std::exception_ptr(std::exception_ptr)>;

  Executor(std::shared_ptr<Engine> engine, int place);
  ~Executor();

  Engine& engine() const { return *engine_; }
  Metrics& metrics() { return metrics_; }
  advice::Advisor& advisor() { return *advisor_; }
  // Times a collective, until the result is dropped.
  Timeline::Span time_collective(std::string_view description) {
    return {timeline_, metrics_.collective_nanoseconds,
            description.substr(0, description.find('('))};
  }
  void join_job(std::shared_ptr<Gate> gate, EffectFailureHandler on_effect_failure);

  Recording record();
  graph::ValuePtr upload(hlo::Type type, const void* data) const;
  // Copies bytes [offset, offset + size) of a value, ending the step if the value is part of it.
  void read(graph::ValuePtr value, size_t offset, std::span<std::byte> destination);
  // Under SPMD, these two likewise. The sharding is null for an upload that nothing has used.
  const hlo::Sharding* sharding_of(const graph::ValuePtr& value);
  void read_part(const graph::ValuePtr& value, int place, std::span<std::byte> destination);

  // Ends the step.
  void sync();
  // Ends the step if it holds effects, which peers may be waiting for.
  void launch_effects();
  // For a job that has failed, whose collectives now fail at once: launches them, waits, and
  // forgets the errors, so that they do not reach the next job on this device.
  void discard_effects();
  // Keeps the host from running far ahead of the device.
  void pace();
  // Waits for all that has been launched.
  void wait();
  // Runs a task on the host in order with the device's effects, and waits for it. An accelerator
  // may by then only have started the steps before it, unless `earlier` says otherwise.
  void run_in_order(std::function<void()> task, Stream::Stage earlier);

  // Throws, once, the first failure that nobody has seen. Every wait ends with this.
  void report_failure();
  // Throws why a value could not be computed, if that is known by now.
  void check(const graph::Value& value);

 private:
  using StepPtr = std::shared_ptr<const graph::Step>;

  void launch(graph::Ending ending);
  void submit(graph::Step step);
  // Every task is submitted under the recording lock.
  uint64_t next_ticket() const { return stream_.last_ticket() + 1; }
  void wait_for(uint64_t ticket, Stream::Stage stage = Stream::Stage::kDone);
  void watch_joint_run();
  Stream::Rest run(const StepPtr& step);
  // Makes what `work` throws the step's failure.
  void attempt(const graph::Step& step, const std::function<void()>& work);
  void await(const graph::ValuePtr& value);
  bool partition(graph::Step& step);
  bool look_up(graph::Step& step);
  void build(const graph::Step& step);
  Stream::Rest execute(const StepPtr& shared);
  void refuse(const graph::Step& step, Engine::Shortage shortage);
  void judge(const graph::Step& step, const std::vector<int64_t>& verdicts, bool is_sure);
  void execute_in_pieces(const graph::Step& step);
  std::shared_ptr<Gate> gate();
  void note_failure(std::exception_ptr failure);

  std::shared_ptr<Engine> engine_;
  int place_;
  Pacer pacer_;
  Metrics metrics_{};
  Timeline timeline_;
  std::unique_ptr<advice::Advisor> advisor_;

  std::mutex mutex_;
  graph::Trace trace_;
  Chooser chooser_;
  int64_t step_count_ = 0;
  // That of the latest step which may not fit.
  std::atomic<uint64_t> doubtful_ticket_ = 0;

  std::mutex failure_mutex_;
  std::exception_ptr unreported_;
  EffectFailureHandler on_effect_failure_;
  std::shared_ptr<Gate> gate_;
  // It lives while an accelerator has that program.
  struct JointRun {
    std::shared_ptr<const graph::Program> program;
    std::chrono::steady_clock::time_point start;
  };
  // The one that runs, or null. Under `failure_mutex_`.
  std::shared_ptr<const JointRun> current_joint_run();
  std::deque<std::weak_ptr<JointRun>> joint_runs_;

  Stream stream_;  // Last, so that its tasks finish while the rest is alive.
};

}  // namespace instep::runtime
