#pragma once

#include "instep/hlo/builder.h"

namespace instep::hlo {

// Sorts arrays of one shape together along `dim`, by the first. NaN is the greatest, and equal
// keys keep their order.
Values sort(const Values& arrays, int64_t dim, bool descending = false);

}  // namespace instep::hlo
