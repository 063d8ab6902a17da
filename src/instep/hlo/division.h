#pragma once

// The partitioner cannot look into a kernel, and would gather its operands. It also gets some
// scatters wrong, and aborts on some Fourier transforms. So each of those has a rule, like
// einsum's, with a letter for each dimension of its operands and results:
//
//   "mk,kn,+mn->mn"
//
// Each device may take a range of any letter. A result that lacks such a letter is then a sum over
// the devices, to which only the first brings an operand marked "+". A dimension that is "." or of
// size 1 is never divided. A letter whose sizes are equal is padded with zeros if it does not
// divide. In the call's own attributes, "<m>" stands for a device's share of the first operand's m.

#include <map>

#include "instep/hlo/sharding.h"

namespace instep::hlo {

// A word of a rule, in which every dimension has a letter of its own but `undivided`.
std::string letters_for(int64_t rank, int64_t undivided = -1);

class Division {
 public:
  Division(const Instruction& call, Values operands, std::vector<Type> results);

  // A call that does nothing, through which Shardy propagates as the rule says.
  Values emit_stand_in() const;
  // The call, on each device's part. `wanted` has the shardings of the operands and then of the
  // results, and it is divided so that the fewest bytes must move.
  Values emit(const Shardings& wanted) const;
  // For where no partitioner will look.
  Values emit_as_it_is() const;

 private:
  struct Term {
    Type type;
    // One for each dimension.
    std::string letters;
    bool is_addend = false;
  };
  // The mesh's axes that divide each letter.
  using Choice = std::map<char, Dims>;

  bool is_result(size_t term) const { return term >= operands_.size(); }
  Shape sizes_of(char letter) const;
  int64_t bytes_moved(const Shardings& wanted, int64_t axis, char letter) const;
  Choice choose(const DeviceMesh& mesh, const Shardings& wanted) const;
  Values call_with(const Values& operands, const std::vector<Type>& results) const;

  const Instruction& call_;
  Values operands_;
  // The operands, and then the results.
  std::vector<Term> terms_;
};

}  // namespace instep::hlo
