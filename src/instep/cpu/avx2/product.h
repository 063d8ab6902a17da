#pragma once

#include "instep/cpu/avx2/matrix.h"
#include "instep/cpu/parallel_for.h"

namespace instep::cpu::avx2 {

// out = left @ right + bias
//
// The order of each element's sum depends only on the inner size, so any split of the result among
// threads gives the same bits.
struct Product {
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

}  // namespace instep::cpu::avx2
