#include "instep/runtime/executor.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include <c10/util/Exception.h>

#include "instep/advice/advisor.h"
#include "instep/advice/dump.h"
#include "instep/advice/notice.h"
#include "instep/base/cores.h"
#include "instep/graph/checks.h"
#include "instep/graph/marks.h"
#include "instep/graph/split.h"

namespace instep::runtime {
namespace {

void refuse_after_fork() {
  TORCH_CHECK(!forked(),
              "The xla device cannot be used in a process that was forked after its first use. "
              "Keep a DataLoader's dataset on the CPU, and start replicas with instep.launch.");
}

std::exception_ptr explain(const pjrt::Error& error, const graph::Program& program) {
  if (const auto failed = graph::FailedCheck::named_in(error.what()))
    return failed->error_in(program);
  try {
    TORCH_CHECK_WITH(OutOfMemoryError, error.code() != PJRT_Error_Code_RESOURCE_EXHAUSTED,
                     "A step ran out of memory on the xla device: ", error.what(),
                     " Use a smaller batch or activation checkpointing.");
    TORCH_CHECK(false, "A step failed on the xla device: ", error.what());
  } catch (const c10::Error&) {
    return std::current_exception();
  }
}

std::exception_ptr explain(Engine::Shortage shortage) {
  try {
    TORCH_CHECK_WITH(OutOfMemoryError, false, "A step would have run out of memory on the xla ",
                     "device: it needs ", shortage.needed >> 20U, " MiB more, and ",
                     shortage.available >> 20U,
                     " MiB are free. None of it has run, so the weights "
                     "are as they were. Drop its gradients, and use a smaller batch or activation "
                     "checkpointing.");
  } catch (const c10::Error&) {
    return std::current_exception();
  }
}

void check_inputs(const graph::Step& step) {
  for (const auto& input : step.inputs) {
    if (input->failed) std::rethrow_exception(input->failure);
  }
}

}  // namespace

Executor::Executor(std::shared_ptr<Engine> engine, int place)
    : engine_(std::move(engine)),
      place_(place),
      pacer_(engine_->steps_in_flight(), core_count()),
      advisor_(std::make_unique<advice::Advisor>(compiling() == Compiling::kAlways ||
                                                 !engine_->target().has_whole_kernels())),
      trace_(engine_->target().most_calls) {}

Executor::~Executor() = default;

void Executor::join_job(std::shared_ptr<Gate> gate, EffectFailureHandler on_effect_failure) {
  const std::scoped_lock lock(failure_mutex_);
  gate_ = std::move(gate);
  on_effect_failure_ = std::move(on_effect_failure);
}

std::shared_ptr<Gate> Executor::gate() {
  const std::scoped_lock lock(failure_mutex_);
  return gate_;
}

Executor::Recording Executor::record() {
  refuse_after_fork();
  return Recording(*this);
}

graph::ValuePtr Executor::upload(hlo::Type type, const void* data) const {
  refuse_after_fork();
  auto outcome = engine_->upload(place_, type, data);
  return std::make_shared<graph::Value>(
      graph::Value{.type = std::move(type), .outcome = std::move(outcome)});
}

const hlo::Sharding* Executor::sharding_of(const graph::ValuePtr& value) {
  const Recording recording = record();
  if (!value->outcome) launch(graph::Ending::kRead);
  return value->outcome->sharding;
}

void Executor::await(const graph::ValuePtr& value) {
  sharding_of(value);
  wait_for(value->outcome->ticket);
  check(*value);
  report_failure();
}

void Executor::read(graph::ValuePtr value, size_t offset, std::span<std::byte> destination) {
  if (const hlo::Sharding* sharding = sharding_of(value)) {
    TORCH_CHECK(!sharding->is_manual(),
                "A manually sharded tensor differs from device to device, so ",
                "it cannot be read, or given to an op that runs on the CPU. Call "
                "disable_manual_sharding first.");
    // Other hosts have some of it.
    if (!sharding->is_whole() && engine_->target().hosts > 1)
      value = graph::marked(record().trace(), value, value->type, hlo::Sharding::whole());
  }
  await(value);
  engine_->read(*value, offset, destination);
}

void Executor::read_part(const graph::ValuePtr& value, int place,
                         std::span<std::byte> destination) {
  await(value);
  engine_->read_part(*value, place, destination);
}

void Executor::sync() {
  {
    const Recording recording = record();
    launch(graph::Ending::kSync);
    advisor_->note_sync();
  }
  pace();
}

void Executor::launch_effects() {
  Recording recording = record();
  if (recording.trace().has_effects()) recording.launch();
}

void Executor::discard_effects() {
  launch_effects();
  try {
    stream_.wait(stream_.last_ticket(), [this] { watch_joint_run(); });
  } catch (const c10::DistBackendError&) {
    return;  // The device is stuck, and only the end of the process frees it.
  }
  const std::scoped_lock lock(failure_mutex_);
  unreported_ = nullptr;
}

void Executor::pace() {
  wait_for(std::max(pacer_.ticket_to_await(stream_.last_ticket()), doubtful_ticket_.load()));
  report_failure();
}

void Executor::wait() {
  refuse_after_fork();
  wait_for(stream_.last_ticket());
  report_failure();
}

void Executor::run_in_order(std::function<void()> task, Stream::Stage earlier) {
  uint64_t ticket = 0;
  {
    Recording recording = record();
    if (trace_.has_effects()) recording.launch();
    timeline_.hand_over();
    ticket = stream_.submit([this, task = std::move(task)] {
      try {
        const Timeline::Span whole(timeline_, metrics_.execute_nanoseconds, "execute");
        const Timeline::Span span = time_collective("collective on the host");
        task();
      } catch (const std::exception&) {
        note_failure(std::current_exception());
      }
      return Stream::Rest();
    });
  }
  wait_for(ticket, earlier);
  report_failure();
}

void Executor::wait_for(uint64_t ticket, Stream::Stage stage) {
  advisor_->advise();
  if (!stream_.is_done(ticket)) {
    const Timeline::Span span(timeline_, metrics_.wait_nanoseconds, "wait");
    stream_.wait(ticket, [this] { watch_joint_run(); }, stage);
  }
  timeline_.hand_over();
}

void Executor::watch_joint_run() {
  std::unique_lock lock(failure_mutex_);
  const std::shared_ptr<const JointRun> run = current_joint_run();
  const std::shared_ptr<Gate> gate = gate_;
  if (!run) return;
  const auto elapsed = std::chrono::steady_clock::now() - run->start;
  lock.unlock();
  gate->watch(*run->program, elapsed);
}

void Executor::report_failure() {
  std::unique_lock lock(failure_mutex_);
  const std::exception_ptr failure = std::exchange(unreported_, nullptr);
  lock.unlock();
  if (failure) std::rethrow_exception(failure);
}

void Executor::check(const graph::Value& value) {
  if (!value.outcome || !value.outcome->failed) return;
  report_failure();
  std::rethrow_exception(value.outcome->failure);
}

void Executor::note_failure(std::exception_ptr failure) {
  const std::scoped_lock lock(failure_mutex_);
  if (!unreported_) unreported_ = std::move(failure);
}

void Executor::launch(graph::Ending ending) {
  if (trace_.empty()) return;
  const auto start = trace_.start();
  const bool is_large = trace_.result_bytes() >= Engine::kLargeStepBytes;
  graph::Step step = trace_.cut();
  if (step.program->calls.empty()) {
    ++step_count_;
    return;
  }
  if (const auto fuse = engine_->target().fuse) fuse(step);
  if (engine_->target().is_partitioned() && !partition(step)) return;
  const bool is_new = look_up(step);
  step.is_interpreted = chooser_.interprets(step, ending);
  metrics_.trace_nanoseconds +=
      std::chrono::nanoseconds(std::chrono::steady_clock::now() - start).count();
  // So that a refusal comes at the line that ends the step, before any later one is recorded.
  if (is_large &&
      !(step.is_interpreted ? step.compiled->has_run.load() : step.compiled->is_built()))
    doubtful_ticket_ = next_ticket();
  advisor_->note_step(step, next_ticket(), ending, is_new);
  submit(std::move(step));
}

// Returns false if that fails the step.
bool Executor::partition(graph::Step& step) {
  bool has_succeeded = false;
  attempt(step, [&] {
    const Timeline::Span span(timeline_, metrics_.compile_nanoseconds, "compile");
    engine_->partition(step);
    has_succeeded = true;
  });
  if (!has_succeeded) ++step_count_;
  return has_succeeded;
}

// Returns whether its program is new.
bool Executor::look_up(graph::Step& step) {
  auto [compiled, is_new] = engine_->look_up(*step.program);
  step.compiled = std::move(compiled);
  if (is_new) {
    ++metrics_.compilations;
    advice::dump(*step.program, engine_->target());
  }
  return is_new;
}

void Executor::submit(graph::Step step) {
  ++step_count_;
  ++metrics_.executions;
  if (step.is_interpreted) ++metrics_.interpretations;
  const graph::Program& program = *step.program;
  if (program.has_effects)
    metrics_.collectives += std::ranges::count_if(program.calls, &graph::Fragment::has_effect);
  for (const graph::Program::Output& output : program.outputs) {
    if (output.donor >= 0) metrics_.donated_bytes += program.inputs[output.donor].bytes();
  }
  timeline_.hand_over();
  for (const auto& output : step.outputs) output->ticket = next_ticket();
  if (const uint64_t last = stream_.last_ticket(); stream_.is_done(last))
    pacer_.note_all_done(last);
  pacer_.note_launch(next_ticket(), step.compiled->is_brief, program.has_effects);
  stream_.submit(
      [this, step = std::make_shared<const graph::Step>(std::move(step))] { return run(step); },
      pacer_.defers());
}

Stream::Rest Executor::run(const StepPtr& step) {
  Stream::Rest rest;
  attempt(*step, [&] { rest = execute(step); });
  if (!rest) return nullptr;
  return [this, step, rest = std::move(rest)] { attempt(*step, rest); };
}

void Executor::attempt(const graph::Step& step, const std::function<void()>& work) {
  std::exception_ptr failure;
  try {
    return work();
  } catch (const pjrt::Error& error) {
    failure = explain(error, *step.program);
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  if (step.program->has_effects || step.program->is_joint) {
    const std::scoped_lock lock(failure_mutex_);
    if (on_effect_failure_) failure = on_effect_failure_(failure);
  }
  note_failure(failure);
  graph::fail_outputs(step, 0, failure);
}

void Executor::build(const graph::Step& step) {
  if (step.is_interpreted || step.compiled->is_built()) return;
  const advice::CompilingNotice notice(step.program->calls.size());
  const Timeline::Span span(timeline_, metrics_.compile_nanoseconds, "compile");
  metrics_.executables += engine_->build(*step.compiled, *step.program);
}

std::shared_ptr<const Executor::JointRun> Executor::current_joint_run() {
  for (bool was_queued = false; !joint_runs_.empty(); was_queued = true) {
    if (const std::shared_ptr<JointRun> run = joint_runs_.front().lock()) {
      if (was_queued) run->start = std::chrono::steady_clock::now();
      return run;
    }
    joint_runs_.pop_front();
  }
  return nullptr;
}

void Executor::execute_in_pieces(const graph::Step& step) {
  std::vector<graph::Step> pieces = graph::split_at_meetings(step);
  metrics_.executions += std::ssize(pieces) - 1;
  if (step.is_interpreted) metrics_.interpretations += std::ssize(pieces) - 1;
  for (graph::Step& piece : pieces) {
    look_up(piece);
    // Dropping it frees what no later piece needs.
    if (const auto rest = execute(std::make_shared<const graph::Step>(std::exchange(piece, {}))))
      rest();
  }
}

Stream::Rest Executor::execute(const StepPtr& shared) {
  const graph::Step& step = *shared;
  check_inputs(step);
  bool is_sure = step.is_sure;
  if (step.program->is_joint) {
    const Gate::Admission admission = gate()->admit(step, [&] { build(step); });
    if (admission == Gate::Admission::kRefused) {
      execute_in_pieces(step);
      return nullptr;
    }
    is_sure = admission == Gate::Admission::kSure;
  }
  build(step);
  // What an earlier step holds while it runs is no reason to refuse this one.
  std::optional shortage = engine_->shortage_for(place_, step);
  if (shortage) {
    stream_.drain();
    shortage = engine_->shortage_for(place_, step);
  }
  if (shortage) {
    // A piece has none, since those before it cannot be undone.
    if (step.ancestors.empty()) std::rethrow_exception(explain(*shortage));
    refuse(step, *shortage);
    return nullptr;
  }
  const target::Target& target = engine_->target();
  // Collectives on the transport notice a peer's failure themselves.
  std::shared_ptr<JointRun> joint_run;
  if (step.program->is_joint && !target.calls_transport) {
    const std::scoped_lock lock(failure_mutex_);
    current_joint_run();
    joint_run = std::make_shared<JointRun>(step.program, std::chrono::steady_clock::now());
    joint_runs_.push_back(joint_run);
  }
  const Timeline::Span span(timeline_, metrics_.execute_nanoseconds, "execute");
  const auto start = std::chrono::steady_clock::now();
  Engine::Run run = engine_->run(place_, step);
  step.compiled->is_brief =
      target.suits_bursts &&
      target.suits_bursts(*step.program, std::chrono::steady_clock::now() - start);
  // Most programs that run once never run again.
  if (!step.compiled->has_run.exchange(true) || !step.is_interpreted)
    step.compiled->forget_interpretation();
  // What a failed check has touched must not reach a later step, so that waits for the verdicts.
  if (!run.wait || !is_sure) {
    judge(step, run.finish(), is_sure);
    return nullptr;
  }
  return [this, shared, joint_run, wait = std::move(run.wait)] {
    const Timeline::Span waiting(timeline_, metrics_.execute_nanoseconds, "execute");
    check_inputs(*shared);
    wait(/*wants_verdicts=*/false);
  };
}

void Executor::judge(const graph::Step& step, const std::vector<int64_t>& verdicts, bool is_sure) {
  const graph::Program& program = *step.program;
  const auto failed = graph::FailedCheck::first_among(verdicts);
  if (failed && std::cmp_less(failed->number, program.shared_check_count)) {
    std::rethrow_exception(failed->error_in(program));
  }
  if (program.is_joint && program.shared_check_count > 0 && !is_sure) gate()->confirm(step);
  if (!failed) return;
  const std::exception_ptr failure = failed->error_in(program);
  note_failure(failure);
  graph::fail_outputs(step, failed->call_in(program), failure);
}

// What the step would have overwritten keeps its content. Its other results are lost.
void Executor::refuse(const graph::Step& step, Engine::Shortage shortage) {
  const graph::Program& program = *step.program;
  const std::exception_ptr failure = explain(shortage);
  note_failure(failure);
  for (size_t i = 0; i < step.outputs.size(); ++i) {
    const int input = step.ancestors[i];
    if (input < 0) step.outputs[i]->fail(failure);
    if (input < 0 || program.outputs[i].donor >= 0) continue;
    engine_->copy(place_, (step.recorded ? *step.recorded : program).inputs[input],
                  *step.inputs[input], *step.outputs[i]);
  }
  for (size_t i = 0; i < step.outputs.size(); ++i) {
    const int donor = program.outputs[i].donor;
    if (donor >= 0) step.outputs[i]->take(*step.inputs[donor]);
  }
  if (!program.has_effects && !program.is_joint) return;
  try {
    gate()->refuse(step);
  } catch (const c10::DistBackendError&) {
    return;  // The job is over, and its next collective will say so. These weights are still good.
  }
}

}  // namespace instep::runtime
