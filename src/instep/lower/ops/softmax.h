#pragma once

#include "instep/lower/lowering.h"

namespace instep::lower {

// The pieces of a softmax along `dims`. The reduced ones keep those dimensions.
struct Softmax {
  // With `masked_rows_are_zero`, a row that is all -inf gives zeros, not NaN.
  Softmax(Value x, const Dims& dims, bool masked_rows_are_zero);

  Value probabilities() const { return exp(shifted) / total; }
  Value log_probabilities() const { return shifted - log(total); }
  Value log_sum_exp() const { return peak + log(total); }

  Value peak;
  Value shifted;
  Value total;
};

}  // namespace instep::lower
