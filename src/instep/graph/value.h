#pragma once

#include <atomic>
#include <exception>
#include <memory>

#include "instep/graph/lineage.h"
#include "instep/hlo/type.h"
#include "instep/pjrt/client.h"

namespace instep::graph {

// Where the stream leaves an array, or the reason why it could not.
struct Outcome : std::enable_shared_from_this<Outcome> {
  void fail(std::exception_ptr reason) {
    if (failed) return;
    failure = std::move(reason);
    failed = true;
  }

  pjrt::Buffer buffer;
  std::exception_ptr failure;
  std::atomic<bool> failed = false;
  // The stream's task that fills this in. Zero for an upload.
  uint64_t ticket = 0;
};

// An immutable array: recorded, running or done. Storages and the trace alone hold values, so the
// count of holders says whether one is live. The stream holds outcomes, which keeps that count, and
// with it the program, independent of timing.
struct Value {
  hlo::Type type;
  // Null until the step that computes it is launched.
  std::shared_ptr<Outcome> outcome;
  // Its place in the current trace, if it has one.
  int slot = -1;
  Lineage lineage;
};

using ValuePtr = std::shared_ptr<Value>;

}  // namespace instep::graph
