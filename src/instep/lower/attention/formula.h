#pragma once

// Attention in plain StableHLO. A long one takes its queries a block at a time, so its memory is
// linear in the length.

#include "instep/lower/attention/attention.h"

namespace instep::lower {

// The output and log_sum_exp.
Values attend_by_formula(const Attention& attention);
// The gradients of the query, the key and the value, and of the scores if that is wanted.
Values differentiate_by_formula(const Attention& attention, const Saved& saved, bool wants_scores);

// Which weights dropout keeps, for the queries from `first` on. See base/dropout.h.
Value kept_weights(Value seeds, Value first, int64_t queries, int64_t keys, Value chance);

}  // namespace instep::lower
