#include "instep/device/history.h"

#include <algorithm>
#include <deque>

#include "instep/device/block.h"
#include "instep/device/fallback.h"
#include "instep/device/registration.h"

namespace instep::device {
namespace {

constexpr size_t kMostHistories = 8;

// The latest results of `cat` that could be histories.
thread_local std::deque<std::weak_ptr<Storage>> candidates;

bool holds_few_integers(const c10::IValue& value) {
  const at::Tensor& x = value.toTensor();
  return x.is_xla() && c10::isIntegralType(x.scalar_type(), /*includeBool=*/true) &&
         storage_of(x).is_small();
}

// Whether it is a candidate that the current step does not compute.
bool is_history(Storage& storage) {
  const auto is_same = [&](const auto& each) { return each.lock().get() == &storage; };
  if (std::ranges::none_of(candidates, is_same)) return false;
  const auto recording = storage.device().executor().record();
  return storage.is_on_host() || (storage.value() && storage.value()->outcome);
}

}  // namespace

void run_cat(Op& op, const c10::OperatorHandle& handle, torch::jit::Stack& stack) {
  const auto parts = stack[stack.size() - handle.schema().arguments().size()].toListRef();
  // Training has no such loops, and a read would cut its step.
  if (parts.empty() || c10::GradMode::is_enabled() || BlockRecorder::current() ||
      !std::ranges::all_of(parts, holds_few_integers)) {
    return run(op, handle, stack);
  }
  if (is_history(storage_of(parts[0].toTensor()))) {
    run_on_cpu(handle, stack);
  } else {
    run(op, handle, stack);
  }
  candidates.push_front(storage_of(stack.back().toTensor()).weak());
  if (candidates.size() > kMostHistories) candidates.pop_back();
}

}  // namespace instep::device
