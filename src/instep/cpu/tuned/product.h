#pragma once

#include "instep/base/parallel_for.h"
#include "instep/cpu/tuned/matrix.h"

namespace instep::cpu::tuned {

// out = left @ right + bias, summed in float32 whatever the formats.
//
// The order of each element's sum depends only on the inner size, so any split of the result among
// threads gives the same bits.
struct Product {
  // The terms are summed in blocks of this many, and then the blocks one after another.
  static int64_t block_depth(int64_t depth, Format format);

  // The operands', or float32 if they differ.
  Format format() const {
    return left.data.format() == right.data.format() ? left.data.format() : Format::kFloat;
  }

  Product with_rows(int64_t first, int64_t most) const;
  Product with_columns(int64_t first, int64_t most) const;
  Product with_depth(int64_t first, int64_t most) const;
  // The same sums, with the same bits, as right^T @ left^T.
  Product transposed() const;

  Matrix left;
  Matrix right;
  Matrix out;
  // A number for each column, or null.
  const float* bias = nullptr;
  // Adds to what `out` holds, instead of the bias.
  bool accumulates = false;
  // If so, the bias has a number for each row instead.
  bool is_bias_by_row = false;
};

// The size of the fewest equal blocks of at most about `most`, as a multiple of `unit`.
constexpr int64_t block_size(int64_t total, int64_t most, int64_t unit) {
  return round_up(divide_up(total, divide_up(total, most)), unit);
}

// Their shapes may differ. The threads get equal shares of the work.
void multiply_all(std::span<const Product> products, const ParallelFor& parallel_for);
inline void multiply(const Product& product, const ParallelFor& parallel_for) {
  multiply_all({&product, 1}, parallel_for);
}

}  // namespace instep::cpu::tuned
