#pragma once

#include "instep/cpu/avx2/matrix.h"

namespace instep::cpu::avx2 {

// One head. Each matrix has a contiguous row for each position. The scores exist only a few rows at
// a time.
struct Head {
  Source query;
  Source key;
  Source value;
  // Added to the scores, unless its data is null.
  Source mask;
  float scale = 1;
  bool is_causal = false;
};

// A query that sees no key gets zeros.
void attend(const Head& head, const Target& output, float* log_sum_exp);

struct HeadGradients {
  Source output;
  Target query;
  Target key;
  Target value;
  // Adds to those of the key and the value, which an earlier head shares.
  bool accumulates = false;
};

void attend_backward(const Head& head, const Source& output, const float* log_sum_exp,
                     const HeadGradients& grads);

}  // namespace instep::cpu::avx2
