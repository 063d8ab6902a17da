#pragma once

// Zen 5 can multiply two pairs of bfloat16s in the time of two floats. A pair is moved as one
// float is, so the same panels and tiles serve, with half the depth.

#include <optional>

#include "instep/cpu/simd/simd.h"
#include "instep/cpu/tuned/scratch.h"

namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET {

// Bfloat16s, with each two rows as one of pairs. An odd one at the end is paired with zeros.
class PairedRows {
 public:
  explicit PairedRows(const Matrix& matrix);

  const Matrix& matrix() const { return matrix_; }

 private:
  Matrix matrix_;
  // If the pairs lie in memory as they are.
  Table rows_;
  Table columns_;
  std::optional<ScratchMatrix> made_;
};

// Rounds floats to bfloat16s, and makes each two columns one of pairs. The rows or the columns of
// `from` are contiguous.
class PairedColumns {
 public:
  PairedColumns(Strided from, int64_t height, int64_t width);

  Strided pairs() const { return pairs_; }

 private:
  Scratch memory_;
  Strided pairs_;
};

}  // namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET
