#pragma once

#include "instep/lower/lowering.h"

namespace instep::lower {

// log(exp(a) + exp(b)), without overflow.
inline Value log_add_exp(Value a, Value b) {
  // Two equal infinities would give a difference of NaN.
  return maximum(a, b) + log1p(exp(select(equal(a, b), 0, -abs(a - b))));
}

inline Value log_sigmoid(Value x) { return minimum(x, 0) - log1p(exp(-abs(x))); }

}  // namespace instep::lower
