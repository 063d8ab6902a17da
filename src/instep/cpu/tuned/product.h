#pragma once

#include "instep/base/parallel_for.h"
#include "instep/cpu/tuned/matrix.h"

namespace instep::cpu::tuned {

// out = left @ right + bias
//
// The order of each element's sum depends only on the inner size, so any split of the result among
// threads gives the same bits.
struct Product {
  Product with_rows(int64_t first, int64_t most) const;
  Product with_columns(int64_t first, int64_t most) const;
  Product with_depth(int64_t first, int64_t most) const;

  Source left;
  Source right;
  Target out;
  // A contiguous row, or null.
  const float* bias = nullptr;
  // Adds to what `out` holds, instead of the bias.
  bool accumulates = false;
};

// Computes `count` products of one shape.
void multiply_all(int64_t count, const ParallelFor& parallel_for,
                  const std::function<Product(int64_t)>& product_at);

}  // namespace instep::cpu::tuned
