#pragma once

#include <array>

#include "instep/interpreter/primitives.h"
#include "instep/interpreter/routine.h"

namespace instep::interpreter {

// An array that is in memory, or that an elementwise op would make of others.
struct Term {
  hlo::Type type;
  std::optional<View> view;
  Primitive primitive = nullptr;
  c10::SmallVector<Term*, 3> operands;
  bool calls_libtorch = false;
  // Whether it is free of subnormal numbers, which a seal would flush.
  bool is_flushed = false;
};

// Computes a term in one pass, a block at a time, so that what lies between its ops stays in the
// cache. The blocks are the same on any number of cores, and so are the bits.
class Loop {
 public:
  // Goes through the term's dimensions in that order.
  Loop(const Term& term, const hlo::Dims& order);

  const std::vector<Walk>& loads() const { return loads_; }

  void store(const Frame& frame, const Walk& target) const;
  // Some of the elements, on this thread. `begin` starts a block.
  void store(const Frame& frame, const Walk& target, int64_t begin, int64_t end) const;
  // Into how many parts `fold` cuts a row of that length.
  int64_t parts_of(int64_t length) const { return (length + block_ - 1) / block_; }
  // Reduces each part of each row to one element of `results`, which has no gaps.
  void fold(const Frame& frame, Fold fold, int64_t length, const View& results) const;

 private:
  struct Op {
    // Null for a load.
    Primitive primitive = nullptr;
    // Earlier ops, or else the load.
    c10::SmallVector<int, 3> operands;
    int spare = 0;
  };

  class Worker;

  int add(const Term& term, const hlo::Dims& order, std::vector<const Term*>& added);
  bool is_fixed(const Op& op) const {
    return !op.primitive && loads_[op.operands[0]].is_one_element();
  }
  void share_spares();
  // Whether it would copy an array onto itself.
  bool is_there(const Frame& frame, const Walk& target) const;

  std::vector<Op> ops_;
  std::vector<Walk> loads_;
  int64_t count_;
  int64_t block_;
  int spare_count_ = 0;
  int64_t widest_ = 1;
};

}  // namespace instep::interpreter
