#pragma once

#include <deque>

#include "instep/hlo/function.h"
#include "instep/interpreter/loop.h"

namespace instep::interpreter {

using Terms = std::vector<Term*>;

// Turns a block of ops into a routine. Elementwise ops gather in terms, and ops that move data
// change views, until something needs an array in memory.
class Planner {
 public:
  static Routine plan(const std::vector<hlo::Type>& types, const hlo::Block& block);

  const std::vector<hlo::Type>& types() const { return types_; }
  const hlo::Type& result_of(const hlo::Instruction& op, size_t i = 0) const {
    return types_[op.results[i]];
  }
  // A block on scalars may be given arrays of one shape.
  Terms evaluate(const hlo::Block& block, const Terms& arguments);

  Term* term(View view);
  Term* constant(hlo::DType dtype, int64_t bits);
  // An elementwise op, or a direction of comparison. Scalars are broadcast.
  Term* apply(std::string_view op, Terms operands, hlo::DType result);
  Term* convert(Term* x, hlo::DType dtype);

  // Computes it if need be, with its dimensions in that order, or else row-major.
  const View& view_of(Term* x, const hlo::Dims& order = {});
  // As compiled programs hold arrays: row-major and aligned.
  View plain(Term* x);
  // That of the largest array from which it is computed.
  static hlo::Dims order_of(const Term* x);

  View fresh(const hlo::Type& type, const hlo::Dims& order = {});
  // A copy that may be written to. If `x` is an operand that nothing reads later, it may cost
  // nothing.
  View copy_of(Term* x, const hlo::Dims& order = {});
  // The same view, to be moved by a pass, which sets its area's address.
  View moving(View view);

  void store(Term* x, const View& target);
  // The areas are all that it reads and writes.
  void add(const std::vector<int>& areas, Routine::Pass pass);
  static std::vector<int> areas_of(const Loop& loop, int written);

 private:
  struct Area {
    Routine::Place place;
    int64_t bytes = 0;
    // The area in which a moving one lies.
    int base = -1;
    int first_pass = -1;
    int last_pass = -1;
    // The operands that its first pass could overwrite in making it.
    std::vector<int> sources;
    // Those of which it reads nothing but the element in its own place, of any width.
    std::vector<int> in_step;
  };

  explicit Planner(const std::vector<hlo::Type>& types) : types_(types), values_(types.size()) {}

  int add_area(Area area);
  Term* lazy(hlo::Type type, Primitive primitive, const Terms& operands);
  bool covers_area(const View& view) const;
  int give_out(Term* result, int64_t index);
  void offer_sweep(int result);
  void place_scratch();

  const std::vector<hlo::Type>& types_;
  Terms values_;
  std::deque<Term> terms_;
  // The operands come first.
  std::vector<Area> areas_;
  int operand_count_ = 0;
  // The latest pass that could run in parts, and what it makes.
  Routine::Sweep last_sweep_;
  int swept_area_ = -1;
  Routine routine_;
};

}  // namespace instep::interpreter
