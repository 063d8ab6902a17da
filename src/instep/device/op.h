#pragma once

#include <atomic>
#include <mutex>
#include <set>
#include <unordered_map>

#include <ATen/core/stack.h>

#include "instep/device/storage.h"
#include "instep/lower/lowering.h"

namespace instep::device {

// A lowering, with its plan for each signature that it has met. Once a plan exists, recording the
// op is a look-up and an append.
class Op {
 public:
  enum class Result : uint8_t {
    kRecorded,
    // Its inputs are on the host, and the CPU gives the same small result sooner.
    kBetterOnHost,
    // The lowering refused: the arguments are either wrong, or of a kind that it does not cover.
    kRefused,
  };

  explicit Op(lower::Lowering lowering) : lowering_(std::move(lowering)) {}

  // If it records, it replaces the arguments on the stack with the results. Without a line, it asks
  // for the user's when that is of use.
  Result record(const c10::FunctionSchema& schema, torch::jit::Stack& stack, Line line = nullptr);

 private:
  using Storages = c10::SmallVector<Storage*, 6>;
  // For each tensor, its offset, or a negative tag if the offset is an input.
  using Offsets = c10::SmallVector<int64_t, 6>;
  using PlanPtr = std::shared_ptr<const lower::Plan>;

  // The plans for calls that differ in their tensors' offsets alone.
  struct Family {
    int64_t first_step = 0;
    int64_t last_era = 0;
    std::vector<bool> offset_moves;
    std::vector<std::pair<Offsets, PlanPtr>> plans;
  };

  // Returns whether they have changed, so that this call and all later ones take them as inputs.
  bool note_steady(const Key& constants, int64_t step);
  // Null if the lowering refuses.
  PlanPtr plan_for(lower::Arguments& arguments, const Storages& storages, Device& device,
                   int64_t step);
  PlanPtr make_plan(const lower::Arguments& arguments, const Storages& storages,
                    const Family& family, Device& device) const;

  lower::Lowering lowering_;
  std::atomic<bool> needs_line_ = false;
  std::atomic<bool> has_steady_changed_ = false;
  std::mutex mutex_;
  // The lists of steady constants so far, and the step in which the first came.
  std::set<Key> steady_;
  int64_t first_step_ = 0;
  std::unordered_map<Key, Family, KeyHash> families_;
  int64_t era_ = 0;
};

}  // namespace instep::device
