#pragma once

#include "instep/hlo/reduction.h"

namespace instep::hlo {

// Sorts arrays of one shape together along `dim`, by the first. Equal keys keep their order.
Values sort(const Values& arrays, int64_t dim, const Combine& comes_before);

}  // namespace instep::hlo
