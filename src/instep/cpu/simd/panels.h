#pragma once

#include "instep/base/processor.h"
#include "instep/cpu/simd/tile.h"
#include "instep/cpu/tuned/scratch.h"

namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET {

// Copies `matrix` into panels of kWidth columns, each of them row after row, and widens it on the
// way. The last panel is filled up with zeros as far as a tile reads.
template <int64_t kWidth>
void pack(const Matrix& matrix, float* panels);

inline Strided strided(const ScratchMatrix& matrix) { return {matrix.row(0), matrix.stride()}; }

// A right operand that has been packed.
struct Panels {
  static int64_t floats_for(int64_t height, int64_t width) {
    return height * round_up(width, kTileWidth);
  }

  float* at(int64_t row, int64_t column) const {
    const int64_t own = has_pairs ? row / 2 : row;
    return data + (column / kTileWidth * height + own) * kTileWidth + column % kTileWidth;
  }
  // The column starts a panel, and the row a pair.
  Panels from(int64_t row, int64_t column = 0) const {
    return {at(row, column), height, has_pairs};
  }

  float* data;
  // In floats.
  int64_t height;
  // See pairs.h.
  bool has_pairs = false;
};

// With their memory.
class Packed {
 public:
  explicit Packed(const Matrix& matrix) : Packed(matrix, multiplies_pairs(matrix.data.format())) {}
  Packed(const Matrix& matrix, bool has_pairs);

  bool has_pairs() const { return has_pairs_; }
  Panels from(int64_t row, int64_t column = 0) const {
    return Panels{memory_.data(), height_, has_pairs_}.from(row, column);
  }

 private:
  bool has_pairs_;
  int64_t height_;
  Scratch memory_;
};

struct Sizes {
  int64_t height;
  int64_t width;
  int64_t depth;
};

// out = left @ right, or += if it accumulates, for operands that are in the cache. The rows of
// `out` are contiguous. If `right` has pairs, `left` is rounded to bfloat16, and an odd depth
// also takes the next row of `right`, times zero.
void multiply(Strided out, Strided left, Panels right, Sizes sizes, bool accumulates = false);

}  // namespace instep::cpu::tuned::INSTEP_INSTRUCTION_SET
