#pragma once

#include <chrono>
#include <span>
#include <variant>
#include <vector>

#include "instep/graph/step.h"

namespace instep::graph {

using Number = std::variant<double, int64_t>;

// The work recorded since the last step ended. It is a flat list, so nothing here recurses,
// however deep the chain of ops.
class Trace {
 public:
  explicit Trace(size_t most_calls) : most_calls_(most_calls) {}

  // Appends a call, and returns its results, which are valid until the next call.
  std::span<const ValuePtr> append(const FragmentPtr& fragment, std::span<const ValuePtr> arrays,
                                   std::span<const Number> numbers, Line line,
                                   const Lineage& lineage = {});

  // Notes that `result` replaces `previous` in some storage, so it should take over its buffer.
  void overwrite(const ValuePtr& previous, const ValuePtr& result);

  // Notes that the latest call belongs to a backward pass.
  void note_backward() { backward_end_ = nodes_.size(); }

  // Notes that a call has a check which only the device can make.
  void note_doubt() { has_doubts_ = true; }

  bool empty() const { return nodes_.empty(); }
  bool has_effects() const { return has_effects_; }
  // Too long to compile quickly, or keeping too much dead data from being freed.
  bool is_full() const { return is_full_; }

  // The size of all its results: the most memory that they could take.
  int64_t result_bytes() const { return result_bytes_; }
  // When its first op was recorded.
  std::chrono::steady_clock::time_point start() const { return start_; }

  // Takes all the work out. Every value that is still held gets an outcome, and is an output.
  Step cut();

 private:
  struct Node {
    FragmentPtr fragment;
    size_t first_operand;
    size_t first_number;
    size_t first_result;
    Line line;
  };

  struct Slot {
    bool is_input;
    // For a result, the input that it descends from by overwrites. For an input, itself, once it
    // has been overwritten.
    int ancestor = -1;
    // The length of the longest chain of ops that leads to it.
    int depth = 0;
  };

  int slot_of(const ValuePtr& value);
  bool is_held(size_t slot) const { return values_[slot].use_count() > 1; }
  std::span<const int> operands_of(size_t node) const;
  int64_t dead_input_bytes() const;
  std::vector<size_t> needed_nodes(std::vector<bool>& needed_slots) const;
  void pack_numbers(const Node& node, Step& step) const;
  void clear();

  size_t most_calls_;
  std::vector<Node> nodes_;
  std::vector<int> operands_;
  std::vector<Number> numbers_;
  std::vector<ValuePtr> values_;
  std::vector<Slot> slots_;
  int64_t unweighed_input_bytes_ = 0;
  int64_t result_bytes_ = 0;
  size_t backward_end_ = 0;
  std::chrono::steady_clock::time_point start_;
  bool has_effects_ = false;
  bool has_doubts_ = false;
  bool is_full_ = false;
};

}  // namespace instep::graph
