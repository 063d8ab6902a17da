#pragma once

#include <span>
#include <variant>
#include <vector>

#include "instep/graph/program.h"
#include "instep/graph/value.h"

namespace instep::graph {

using Number = std::variant<double, int64_t>;

// A program with the data for one run.
struct Step {
  Program program;
  std::vector<std::shared_ptr<Outcome>> inputs;
  std::array<std::vector<std::byte>, kNumberDTypes.size()> numbers;
  std::vector<std::shared_ptr<Outcome>> outputs;
  // For each call, where the user made it, if that was asked.
  std::vector<Line> lines;
};

// The work recorded since the last step ended. It is a flat list, so nothing here recurses,
// however deep the chain of ops.
class Trace {
 public:
  // Appends a call, and returns its results, which are valid until the next call.
  std::span<const ValuePtr> append(const FragmentPtr& fragment, std::span<const ValuePtr> arrays,
                                   std::span<const Number> numbers, Line line);

  // Notes that `result` replaces `previous` in some storage, so it should take over its buffer.
  void overwrite(const ValuePtr& previous, const ValuePtr& result);

  bool empty() const { return nodes_.empty(); }
  bool has_effects() const { return has_effects_; }
  // Too long to compile quickly, or keeping too much dead data from being freed.
  bool is_full() const { return is_full_; }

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
  };

  int slot_of(const ValuePtr& value);
  bool is_held(size_t slot) const { return values_[slot].use_count() > 1; }
  std::span<const int> operands_of(size_t node) const;
  int64_t dead_input_bytes() const;
  std::vector<size_t> needed_nodes(std::vector<bool>& needed_slots) const;
  void pack_numbers(const Node& node, Step& step) const;

  std::vector<Node> nodes_;
  std::vector<int> operands_;
  std::vector<Number> numbers_;
  std::vector<ValuePtr> values_;
  std::vector<Slot> slots_;
  int64_t unweighed_input_bytes_ = 0;
  bool has_effects_ = false;
  bool is_full_ = false;
};

}  // namespace instep::graph
