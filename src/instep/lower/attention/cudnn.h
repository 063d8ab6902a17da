#pragma once

// cuDNN's fused attention. XLA has calls for it, and does not find it in a graph.

#include "instep/lower/attention/attention.h"

namespace instep::lower {

// It takes no mask, since cuDNN has its own result for a query that sees nothing, and no dropout,
// whose seed XLA wants as a constant.
bool suits_cudnn(const Attention& attention);

// As in formula.h.
Values attend_by_cudnn(const Attention& attention);
Values differentiate_by_cudnn(const Attention& attention, const Saved& saved);

}  // namespace instep::lower
