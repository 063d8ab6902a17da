#include "instep/graph/executor.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include <c10/util/Exception.h>

#include "instep/graph/dump.h"
#include "instep/pjrt/plugin_heap.h"

namespace instep::graph {
namespace {

using hlo::DType;

// One step runs while the next waits, so the device is never idle; more would only hold memory.
constexpr uint64_t kStepsInFlight = 2;

PJRT_Buffer_Type buffer_type(DType dtype) {
  static constexpr std::array kTypes{
      PJRT_Buffer_Type_PRED, PJRT_Buffer_Type_S8,  PJRT_Buffer_Type_S16,  PJRT_Buffer_Type_S32,
      PJRT_Buffer_Type_S64,  PJRT_Buffer_Type_U8,  PJRT_Buffer_Type_U16,  PJRT_Buffer_Type_U32,
      PJRT_Buffer_Type_U64,  PJRT_Buffer_Type_F16, PJRT_Buffer_Type_BF16, PJRT_Buffer_Type_F32,
      PJRT_Buffer_Type_F64};
  return kTypes.at(static_cast<size_t>(dtype));
}

void refuse_after_fork() {
  TORCH_CHECK(!forked(),
              "The xla device cannot be used in a process that was forked after its first use. "
              "Keep a DataLoader's dataset on the CPU, and start replicas with instep.launch.");
}

void verify_checks(const Step& step, const pjrt::Buffer& buffer) {
  std::vector<int64_t> verdicts;
  for (const FragmentPtr& call : step.program.calls) {
    verdicts.resize(verdicts.size() + call->checks.size());
  }
  buffer.read(std::as_writable_bytes(std::span(verdicts)));
  auto verdict = verdicts.begin();
  for (size_t i = 0; i < step.program.calls.size(); ++i) {
    const Fragment& call = *step.program.calls[i];
    for (const Check& check : call.checks) {
      const int64_t index = *verdict++;
      TORCH_CHECK_INDEX(index == Check::kPassed, call.op, " at ", *step.lines[i], ": index ", index,
                        " ", check.complaint);
    }
  }
}

std::exception_ptr explain(const pjrt::Error& error) {
  try {
    TORCH_CHECK_WITH(OutOfMemoryError, error.code() != PJRT_Error_Code_RESOURCE_EXHAUSTED,
                     "A step ran out of memory on the xla device: ", error.what(),
                     " Use a smaller batch or activation checkpointing.");
    TORCH_CHECK(false, "A step failed on the xla device: ", error.what());
  } catch (const c10::Error&) {
    return std::current_exception();
  }
}

}  // namespace

Executor::Executor(std::shared_ptr<Engine> engine, int device_index)
    : engine_(std::move(engine)), device_(engine_->client().devices()[device_index]) {}

void Executor::on_effect_failure(EffectFailureHandler handler) {
  const std::scoped_lock lock(failure_mutex_);
  on_effect_failure_ = std::move(handler);
}

Executor::Recording Executor::record() {
  refuse_after_fork();
  return Recording(*this);
}

ValuePtr Executor::upload(hlo::Type type, const void* data) const {
  refuse_after_fork();
  auto outcome = std::make_shared<Outcome>();
  outcome->buffer = engine_->client().upload(device_, buffer_type(type.dtype), type.shape, data);
  return std::make_shared<Value>(Value{.type = std::move(type), .outcome = std::move(outcome)});
}

void Executor::read(const ValuePtr& value, size_t offset, std::span<std::byte> destination) {
  {
    Recording recording = record();
    if (!value->outcome) recording.launch();
  }
  const Outcome& outcome = *value->outcome;
  stream_.wait(outcome.ticket);
  check(*value);
  report_failure();
  if (engine_->is_cpu()) return outcome.buffer.read_raw(offset, destination);
  std::vector<std::byte> whole(value->type.bytes());
  outcome.buffer.read(whole);
  std::ranges::copy(std::span(whole).subspan(offset, destination.size()), destination.begin());
}

void Executor::sync() {
  record().launch();
  pace();
}

void Executor::launch_effects() {
  Recording recording = record();
  if (recording.trace().has_effects()) recording.launch();
}

void Executor::discard_effects() {
  launch_effects();
  stream_.wait(stream_.last_ticket());
  const std::scoped_lock lock(failure_mutex_);
  unreported_ = nullptr;
}

void Executor::pace() {
  stream_.wait(std::max(stream_.last_ticket() + 1, kStepsInFlight) - kStepsInFlight);
  report_failure();
}

void Executor::wait() {
  refuse_after_fork();
  stream_.wait(stream_.last_ticket());
  report_failure();
}

void Executor::run_in_order(std::function<void()> task) {
  launch_effects();
  stream_.wait(stream_.submit([this, task = std::move(task)] {
    try {
      task();
    } catch (const std::exception&) {
      note_failure(std::current_exception());
    }
  }));
  report_failure();
}

void Executor::report_failure() {
  std::unique_lock lock(failure_mutex_);
  const std::exception_ptr failure = std::exchange(unreported_, nullptr);
  lock.unlock();
  if (failure) std::rethrow_exception(failure);
}

void Executor::check(const Value& value) {
  if (!value.outcome || !value.outcome->failed) return;
  report_failure();
  std::rethrow_exception(value.outcome->failure);
}

void Executor::note_failure(std::exception_ptr failure) {
  const std::scoped_lock lock(failure_mutex_);
  if (!unreported_) unreported_ = std::move(failure);
}

void Executor::launch() {
  if (trace_.empty()) return;
  ++step_count_;
  const auto step = std::make_shared<const Step>(trace_.cut());
  const Program& program = step->program;
  if (program.calls.empty()) return;

  auto [compiled, is_new] = engine_->look_up(program);
  if (is_new) {
    ++metrics_.compilations;
    dump(*step);
  }
  ++metrics_.executions;
  metrics_.collectives += std::ranges::count_if(program.calls, &Fragment::has_effect);
  for (const Program::Output& output : program.outputs) {
    if (output.donor >= 0) metrics_.donated_bytes += program.inputs[output.donor].bytes();
  }
  const uint64_t ticket =
      stream_.submit([this, compiled = std::move(compiled), step] { run(*compiled, *step); });
  for (const auto& output : step->outputs) output->ticket = ticket;
}

void Executor::run(Engine::Compiled& compiled, const Step& step) {
  std::exception_ptr failure;
  try {
    return execute(compiled, step);
  } catch (const pjrt::Error& error) {
    failure = explain(error);
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  if (step.program.has_effects) {
    const std::scoped_lock lock(failure_mutex_);
    if (on_effect_failure_) failure = on_effect_failure_(failure);
  }
  note_failure(failure);
  for (const auto& output : step.outputs) {
    output->failure = failure;
    output->failed = true;
  }
}

void Executor::execute(Engine::Compiled& compiled, const Step& step) {
  std::vector<PJRT_Buffer*> arguments;
  for (const auto& input : step.inputs) {
    if (input->failed) std::rethrow_exception(input->failure);
    arguments.push_back(input->buffer.get());
  }
  const pjrt::Executable* executable = nullptr;
  {
    const Stopwatch stopwatch(metrics_.compile_nanoseconds);
    executable = &engine_->executable(compiled, step.program);
  }

  const Stopwatch stopwatch(metrics_.execute_nanoseconds);
  std::array<pjrt::Buffer, kNumberDTypes.size()> numbers;
  for (size_t i = 0; i < numbers.size(); ++i) {
    if (step.numbers[i].empty()) continue;
    numbers[i] = engine_->client().upload(device_, buffer_type(kNumberDTypes[i]),
                                          std::span(&step.program.number_counts[i], 1),
                                          step.numbers[i].data());
    arguments.push_back(numbers[i].get());
  }
  const pjrt::TemporariesWatch temporaries(executable->temporary_bytes());
  std::vector<pjrt::Buffer> results = executable->run(device_, arguments);
  temporaries.wait();
  for (size_t i = 0; i < step.outputs.size(); ++i) step.outputs[i]->buffer = std::move(results[i]);
  if (!step.program.has_checks) return;
  try {
    verify_checks(step, results.back());
  } catch (const c10::IndexError&) {
    note_failure(std::current_exception());  // The outputs stay, so that the weights survive.
  }
}

}  // namespace instep::graph
