#pragma once

#include <array>
#include <memory>
#include <vector>

#include "instep/graph/program.h"
#include "instep/graph/value.h"

namespace instep::runtime {
class Compiled;
}

namespace instep::graph {

// A program with the data for one run.
struct Step {
  std::shared_ptr<const Program> program;
  // Under SPMD, the same before it was partitioned, with its arrays' own types. Otherwise null.
  std::shared_ptr<const Program> recorded;
  // Null until it is launched.
  std::shared_ptr<runtime::Compiled> compiled;
  // Whether it runs op by op, and needs no executable.
  bool is_interpreted = false;
  // Whether the host has seen that all its checks will pass.
  bool is_sure = false;
  std::vector<std::shared_ptr<Outcome>> inputs;
  std::array<std::vector<std::byte>, kNumberDTypes.size()> numbers;
  std::vector<std::shared_ptr<Outcome>> outputs;
  // For each output, the input that it descends from by writes in place, or -1.
  std::vector<int> ancestors;
  // Under SPMD on several hosts, a hash of its numbers and of its inputs' origins.
  uint64_t origin = 0;
};

// Why a step ended.
enum class Ending : uint8_t {
  // The user, or an optimizer, said so.
  kSync,
  kRead,
  // The device chose to: at a limit, between micro-batches, or for a peer's sake.
  kOwnAccord,
};

}  // namespace instep::graph
