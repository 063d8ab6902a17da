#pragma once

#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "instep/interpreter/threads.h"
#include "instep/interpreter/view.h"

namespace instep::interpreter {

// One run of a routine.
struct Frame {
  std::byte* at(const View& view) const { return areas[view.area] + view.offset; }

  std::span<std::byte*> areas;
  const Threads& threads;
};

// A function, planned as a few passes over memory. Its temporaries lie in memory that it is given.
struct Routine {
  using Pass = std::function<void(const Frame&)>;

  struct Place {
    // A pass sets the address of a moving one.
    enum class Kind : uint8_t { kGiven, kConstant, kScratch, kMoving };
    Kind kind;
    // Among the given arrays or the constants, or the offset in the scratch memory.
    int64_t index = 0;
  };

  // A last pass that makes the only result element by element, and so can run in parts.
  struct Sweep {
    // A part starts at a multiple of this, so that its blocks and bits are those of the whole.
    static constexpr int64_t kPart = 16'384;

    int64_t count = 0;
    // The operands of which nothing is read but the element in the result's place.
    std::vector<int> in_step;
    std::function<void(const Frame&, int64_t begin, int64_t end)> run;
  };

  using Addresses = c10::SmallVector<std::byte*, 24>;

  // `given` holds the row-major operands, then the results.
  Addresses addresses_of(std::span<void* const> given, void* scratch) const;
  void run(std::span<void* const> given, void* scratch, const Threads& threads) const;

  std::vector<Pass> passes;
  std::optional<Sweep> sweep;
  std::vector<Place> areas;
  std::vector<int64_t> constants;
  int64_t scratch_bytes = 0;
  // Whether it changes a copy of an operand, which costs nothing where that may be overwritten.
  bool updates_a_copy = false;
  // For each result, the operands whose memory it may be given.
  std::vector<std::vector<int>> may_overwrite;
};

}  // namespace instep::interpreter
