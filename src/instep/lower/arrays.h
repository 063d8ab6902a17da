#pragma once

// Ways to build, pick from and write to arrays, which several families of ops share.

#include "instep/lower/lowering.h"

namespace instep::lower {

Value zeros(DType dtype, const Shape& shape);
// An i64 array in which each element is its own index along `dim`.
Value places(const Shape& shape, int64_t dim);
// PyTorch's indexing treats a scalar as a vector of one element.
Value at_least_1d(Value x);
// A vector that broadcasts along `dim` of an array of that rank.
Value along_dim(Value vector, int64_t dim, int64_t rank);
// `shape` with another size in one dimension.
Shape with_size(Shape shape, int64_t dim, int64_t size);

// As i64.
Value as_indices(Value index);
// Indices into a dimension of `size`, in [0, size). With `from_end`, negative ones count back.
Value checked(Value index, int64_t size, bool from_end = false);
void check_labels(Value target, int64_t classes, int64_t ignored);

// Stacks coordinates along a new last dimension, as hlo::gather takes them.
Value coordinates(const Values& parts);

// Picks slices of `x`. The dimensions of `index` take the place of `dim`.
Value take(Value x, int64_t dim, Value index);
// If an argument's indices along `dim` are one vector, expanded to the other sizes of `x`, that
// vector, which picks whole slices. Otherwise null.
Value as_expanded_vector(Value index, Value x, int64_t dim);
// The inverse of `take`, which combines `slices` into `x`. Indices out of range are skipped.
Value put(Value x, int64_t dim, Value index, Value slices, const Combine& combine);
// These two take `index` along `dim`, and each element's own place along the others.
Value take_along(Value x, int64_t dim, Value index);
Value put_along(Value x, int64_t dim, Value index, Value updates, const Combine& combine);

// Ways to combine.
inline Value replace(Value /*old*/, Value fresh) { return fresh; }
inline Value add(Value a, Value b) { return a + b; }
inline Value product_of(Value a, Value b) { return a * b; }

Value running_sum(Value x, int64_t dim);
// Where each of `x` would go in its row of `sequence`: before its equals, or after them.
Value search_sorted(Value sequence, Value x, bool right);

// Makes null the gradients that a backward op was not asked for.
Values only_wanted(Values grads, const std::vector<bool>& wanted);

// Stores `result` with its channels last if the op's first tensors have theirs so.
Value in_format_of_inputs(Value result, size_t count = 1);

}  // namespace instep::lower
