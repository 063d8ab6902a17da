#pragma once

#include <atomic>
#include <cstdint>

namespace instep::runtime {

using Counter = std::atomic<int64_t>;

// What one device has done. Counts are taken as work is launched, and times as it finishes.
struct Metrics {
  // Programs that were not in memory, each of which an accelerator compiles or finds on disk.
  Counter compilations;
  // Those really compiled or loaded, on the stream. A long program has several.
  Counter executables;
  Counter executions;
  // The executions that went op by op.
  Counter interpretations;
  Counter recorded_ops;
  // Ops seen with a new signature, for each of which a fragment was made.
  Counter lowerings;
  // Graphs of torch.compile that joined a step as one block.
  Counter replays;
  Counter collectives;
  Counter donated_bytes;
  // On the user's thread: from each step's first op to its end, and blocked on the device.
  Counter trace_nanoseconds;
  Counter wait_nanoseconds;
  // On the stream. Collectives are part of executing.
  Counter compile_nanoseconds;
  Counter execute_nanoseconds;
  Counter collective_nanoseconds;
};

}  // namespace instep::runtime
