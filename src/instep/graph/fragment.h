#pragma once

#include <limits>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "instep/hlo/function.h"
#include "instep/hlo/sharding.h"

namespace instep::interpreter {
struct Routine;
}

namespace instep::graph {

struct Parameter {
  enum class Kind : uint8_t {
    kArray,
    // A scalar from the host, which may change without changing the program.
    kNumber,
    // A zero whose value XLA cannot see.
    kHiddenZero,
    // Orders this fragment after the effects before it.
    kToken,
  };

  Kind kind;
  hlo::Type type;
};

// Says that some indices must lie in a range. XLA would clamp them in silence, so the fragment
// returns an i64: an index that does not, or kPassed.
struct Check {
  static constexpr int64_t kPassed = std::numeric_limits<int64_t>::min();

  // Follows "<op>: index 12 " in the error.
  std::string complaint;
  // If not, it is about values, as a division by zero is, and the complaint is the whole error.
  bool is_about_index = true;
};

// A collective that some replicas launch together, each in its own group.
struct Meeting {
  // All that decides the fragment, in the user's terms. It is the same on them all.
  std::string description;
  // Such as "all_reduce".
  std::string kind;
  int64_t group_size = 0;
  // Their ordinals, in rising order.
  std::vector<int64_t> party;
};

// What a fragment says of its one array's sharding under SPMD. See marks.h.
struct Mark {
  enum class Kind : uint8_t { kDivide, kToManual, kFromManual };

  // Null if it says nothing.
  const hlo::Sharding* sharding = nullptr;
  Kind kind = Kind::kDivide;
  // That of the manual parts.
  const hlo::DeviceMesh* mesh = nullptr;
};

// What may run a fragment.
enum class Runner : uint8_t { kCompiler, kEither, kInterpreter };

// One op, lowered for one signature: a StableHLO function that programs call. It returns its
// results, then one value for each check, then a token if it has an effect.
struct Fragment {
  struct Planned {
    std::once_flag once;
    std::shared_ptr<const interpreter::Routine> routine;
  };

  std::string op;
  hlo::Function function;
  Runner runner = Runner::kCompiler;
  std::vector<Parameter> parameters;
  std::vector<hlo::Type> results;
  std::vector<Check> checks;
  bool has_effect = false;
  std::optional<Meeting> meeting;
  Mark mark;
  // Equal for equal fragments, and never given to another.
  int64_t id = 0;
  // A hash, which other processes can compare.
  uint64_t digest = 0;
  // The interpreter's.
  std::unique_ptr<Planned> planned = std::make_unique<Planned>();

  // Whether a compiled program calls out for it, so that it is fused with nothing.
  bool is_kernel() const {
    return function.traits.has_custom_call || runner == Runner::kInterpreter;
  }
  // Whether a failed check stops the program before it. An accelerator's program cannot stop, so
  // after meetings the hosts compare their verdicts.
  bool is_guarded() const { return has_effect && !meeting; }
  // How many of its parameters are arrays.
  size_t array_count() const;
};

using FragmentPtr = std::shared_ptr<const Fragment>;

// Gives a fragment its id and digest.
FragmentPtr intern(Fragment fragment);

}  // namespace instep::graph
