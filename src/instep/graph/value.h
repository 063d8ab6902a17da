#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <vector>

#include "instep/graph/lineage.h"
#include "instep/hlo/sharding.h"
#include "instep/pjrt/client.h"

namespace instep::graph {

// Where the stream leaves an array, or the reason why it could not.
struct Outcome : std::enable_shared_from_this<Outcome> {
  void fail(std::exception_ptr reason) {
    if (failed) return;
    failure = std::move(reason);
    failed = true;
  }

  // Takes the other's content.
  void take(Outcome& other) {
    buffer = std::move(other.buffer);
    parts = std::move(other.parts);
  }

  pjrt::Buffer buffer;
  // Under SPMD, in place of that. An upload is on the host until it has a sharding and parts. Any
  // other has its sharding from its launch on.
  std::atomic<std::shared_ptr<const std::vector<std::byte>>> on_host;
  const hlo::Sharding* sharding = nullptr;
  std::vector<pjrt::Buffer> parts;
  // A hash of what it was made from, where each host has made a copy of its own. Otherwise zero.
  uint64_t origin = 0;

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
  // Under SPMD, the sharding that it was made to have, if any.
  const hlo::Sharding* mark = nullptr;
};

using ValuePtr = std::shared_ptr<Value>;

}  // namespace instep::graph
