// Shows the device's timeline in torch.profiler's traces.

#include <torch/csrc/autograd/profiler_kineto.h>
#include <torch/version.h>

#include "instep/runtime/timeline.h"

namespace instep::device {
namespace {

bool is_profiling() {
  using namespace torch::profiler::impl;
  if (profilerType() != ActiveProfilerType::KINETO) return false;
  // One that watches all threads takes no events of a backend's.
#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR < 14
  return !ProfilerStateBase::get(/*global=*/true);
#else
  return !ProfilerStateBase::getGlobal();
#endif
}

void report(const runtime::Timeline::Event& event) {
  const auto microseconds = [](auto time) {
    return std::chrono::duration_cast<std::chrono::microseconds>(time.time_since_epoch()).count();
  };
  torch::autograd::profiler::reportBackendEventToActiveKinetoProfiler(
      microseconds(event.start), microseconds(event.start + event.length), /*debug_handle=*/-1,
      at::RecordScope::USER_SCOPE, event.name, "xla");
}

[[maybe_unused]] const bool has_profiler =
    (runtime::Timeline::profiler() = {.is_on = is_profiling, .report = report}, true);

}  // namespace
}  // namespace instep::device
