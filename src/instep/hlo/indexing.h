#pragma once

#include "instep/hlo/reduction.h"

namespace instep::hlo {

// `indices` has shape [batch..., n], and each of its rows picks along the first n dimensions of
// `x`. The result has shape [batch..., the rest of x]. Indices out of range are clamped.
Value gather(Value x, Value indices);

// The inverse: combines `updates` into those places. Indices out of range are skipped.
Value scatter(Value x, Value indices, Value updates, const Combine& combine);

// The same two along one dimension, with the others as batches that the partitioner can divide.
// The interpreter lacks them, so they suit only a partitioned function.
bool suits_batches(Value x, int64_t dim, Value index);
Value gather_in_batches(Value x, int64_t dim, Value index);
Value scatter_in_batches(Value x, int64_t dim, Value index, Value updates, const Combine& combine);

}  // namespace instep::hlo
